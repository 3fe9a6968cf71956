"""Submit jobs to a cluster shaped like KubeRay's, and print how each ended.

The head offers no cores, and the worker node has its own copy of a job's files. Start this in its own network
and process namespaces: nothing can then be reached from it, and all that it starts ends with it.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from tests.server import MlflowServer

RAY = [sys.executable, "-c", "from ray.scripts.scripts import main; main()"]
OWN_FILES = ["unshare", "-m", "sh", "-c", 'mkdir -p "$0" && mount -t tmpfs none "$0" && exec "$@"']
# `ray start` adds no node to a cluster that is kept on loopback.
WORKER_NODE = """
import sys, threading
import ray
from orchestrator.compat.ray import worker_node

places = dict(gcs_address="127.0.0.1:6379", node_ip_address="127.0.0.1", temp_dir=sys.argv[1])
size = dict(num_cpus=1, num_gpus=0, object_store_memory=10**8)
with worker_node(ray, dashboard_agent_listen_port=0, **places, **size):
    print("started", flush=True)
    threading.Event().wait()
"""


def start_nodes(folder):
    # With this file in its home, Ray's API server does not ask cloud metadata services where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(folder),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    head = ["start", "--head", "--port=6379", f"--temp-dir={folder}"]
    size = ["--num-cpus=0", "--num-gpus=0", "--object-store-memory=100000000"]
    subprocess.run([*RAY, *head, *size], cwd=folder, stdout=sys.stderr, check=True)
    packages = folder / "session_latest" / "runtime_resources" / "working_dir_files"
    command = [*OWN_FILES, packages, sys.executable, "-c", WORKER_NODE, folder]
    worker = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    assert worker.stdout.readline() == "started\n"


def main(ray_folder, server_folder, runtime_env, *entry_points):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    assert os.getpid() == 1
    start_nodes(Path(ray_folder))
    server = MlflowServer(Path(server_folder))
    server.start()
    submit = [*RAY, "job", "submit", "--address=http://127.0.0.1:8265", f"--runtime-env-json={runtime_env}"]
    for entry_point in entry_points:
        words = [word.replace("SERVER", server.uri) for word in json.loads(entry_point)]
        command = [*submit, "--", sys.executable, "-m", "orchestrator", *words]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
        print(json.dumps([done.returncode, done.stdout]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
