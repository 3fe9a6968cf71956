"""The program that srun starts on a node: it is part of the Ray at an address until its input closes."""

import os
import signal
import sys
import threading

from orchestrator.compat.ray import bare_node, worker_node
from orchestrator.runtime.cluster import slurm
from orchestrator.runtime.cluster.allocation import address_towards, own_resources
from orchestrator.runtime.cluster.connection import OBJECT_STORE_BYTES, reserved_port, temp_folder


def serve(head: str) -> None:
    import ray

    # A warning is for the command, which needs this node while it saves.
    for warning in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU):
        signal.signal(warning, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # Ray's processes would inherit the input, and could read from it.
    with os.fdopen(os.dup(0), "rb", buffering=0) as given, open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
        reader = threading.Thread(target=given.read, daemon=True)
        reader.start()
        address = address_towards(head.rpartition(":")[0])
        with (
            temp_folder() as folder,
            reserved_port() as port,
            bare_node(ray, port, address),
            worker_node(
                ray,
                gcs_address=head,
                node_ip_address=address,
                node_name=slurm.this_node(),
                temp_dir=str(folder),
                object_store_memory=OBJECT_STORE_BYTES,
                **own_resources(),
            ) as is_alive,
        ):
            while reader.is_alive():
                if not is_alive():
                    sys.exit("Ray's raylet has ended.")
                reader.join(1)


if __name__ == "__main__":
    serve(sys.argv[1])
