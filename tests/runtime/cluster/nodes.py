"""A Ray cluster of two nodes on loopback, in a process of its own."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile

# Without its API server, the head node neither reports usage nor asks cloud metadata services where it is.
_CLUSTER = """
import sys
from unittest import mock
import ray
from ray.cluster_utils import Cluster

Node = ray._private.node.Node
with mock.patch.object(Node, "start_api_server"), mock.patch.object(Node, "_webui_url", "", create=True):
    options = dict(num_cpus=1, object_store_memory=10**8, include_dashboard=False)
    cluster = Cluster(initialize_head=True, head_node_args=options)
    second = cluster.add_node(**options)
print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextlib.contextmanager
def two_nodes(monkeypatch, prefix=()):
    """Yields the head's address and the process id of the second node's raylet."""
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    for name, value in {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": folder,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        "RAY_health_check_period_ms": "500",
    }.items():
        monkeypatch.setenv(name, value)
    # The nodes start in another folder than the sweep, as real ones do.
    options = {"cwd": folder, "env": os.environ | {"HOME": folder}, "text": True}
    command = [*prefix, sys.executable, "-c", _CLUSTER]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as cluster:
            address, raylet = cluster.stdout.readline().split()
            yield address, int(raylet)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
