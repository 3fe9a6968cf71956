"""Ask TensorFlow about its devices in a process of its own, which may crash or hang.

The child writes one line of JSON for each thing it learns, so all that came before a crash is kept.
"""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MARK = "orchestrator-probe "
TIMEOUT_SECONDS = 180
MATRIX_SIZE = 1024


@dataclass
class Probe:
    version: str | None = None
    build: dict[str, Any] = field(default_factory=dict)
    capabilities: list[list[int]] = field(default_factory=list)  # of the NVIDIA cards that it was built for
    gpus: list[str] = field(default_factory=list)
    products: list[dict[str, Any]] = field(default_factory=list)
    stage: str = "importing TensorFlow"
    failure: str | None = None  # how the child ended, if it did not finish
    log: str = ""


def probe_tensorflow(multiply: bool = False) -> Probe:
    command = [sys.executable, "-m", __name__]
    if multiply:
        command.append("multiply")
    # The loader names each library that it misses only at this level.
    verbose = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    probe = Probe()
    child: subprocess.CompletedProcess | subprocess.TimeoutExpired
    try:
        child = subprocess.run(
            command, capture_output=True, timeout=TIMEOUT_SECONDS, env=os.environ | verbose
        )
        if child.returncode < 0:
            probe.failure = f"signal {signal.Signals(-child.returncode).name}"
        elif child.returncode:
            probe.failure = f"exit status {child.returncode}"
    except subprocess.TimeoutExpired as late:
        child = late
        probe.failure = f"no answer in {TIMEOUT_SECONDS} s"
    probe.log = (child.stderr or b"").decode(errors="replace")
    for line in (child.stdout or b"").decode(errors="replace").splitlines():
        if line.startswith(MARK):
            vars(probe).update(json.loads(line.removeprefix(MARK)))
    return probe


def _tell(**facts: Any) -> None:
    print(f"\n{MARK}{json.dumps(facts, default=str)}", flush=True)


def _examine(multiply: bool) -> None:
    import tensorflow as tf

    from orchestrator.runtime.devices.capability import built_capabilities
    from orchestrator.runtime.devices.runtime import gpu_names

    build = dict(tf.sysconfig.get_build_info())
    capabilities = built_capabilities(build, Path(tf.sysconfig.get_include()))
    _tell(version=tf.__version__, build=build, capabilities=capabilities, stage="looking for GPUs")
    gpus = gpu_names(tf)
    _tell(gpus=gpus)
    if not multiply:
        return
    for device in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(device, True)
    tf.config.set_soft_device_placement(False)
    _tell(stage="starting its devices")
    tf.config.list_logical_devices()
    devices = {"CPU": "CPU:0"} | {f"GPU {index}": f"GPU:{index}" for index in range(len(gpus))}
    products = []
    for name, device in devices.items():
        _tell(stage=f"multiplying on {name}")
        try:
            products.append({"device": name, **_multiply(tf, device)})
        except tf.errors.OpError as error:
            products.append({"device": name, "failure": error.message})
        _tell(products=products)
    if len(gpus) > 1 and (failure := _failure_to_add(tf)):
        _tell(products=[*products, {"device": "Adding across the GPUs", "failure": failure}])


def _failure_to_add(tf: Any) -> str | None:
    """Add known numbers as `device=multi_gpu` adds gradients, and return what went wrong."""
    from orchestrator.errors import RunFailed
    from orchestrator.runtime.devices.replica_check import check_replica_sums

    _tell(stage="adding across the GPUs")
    tf.config.set_soft_device_placement(True)
    try:
        check_replica_sums(tf, tf.distribute.MirroredStrategy())
    except RunFailed as error:
        return str(error).partition("\n")[0]
    except tf.errors.OpError as error:
        return error.message
    return None


def _multiply(tf: Any, device: str) -> dict[str, float]:
    """Return a product's largest error, relative to NumPy's in double precision, and its best rate."""
    import numpy as np

    values = np.random.default_rng(0).standard_normal((2, MATRIX_SIZE, MATRIX_SIZE), dtype=np.float32)
    seconds = []
    with tf.device(device):
        left = tf.identity(values[0])
        right = tf.identity(values[1])
        for _ in range(4):
            started = time.perf_counter()
            for _ in range(5):
                product = tf.matmul(left, right)
            product[0, 0].numpy()  # waits for the device
            seconds.append((time.perf_counter() - started) / 5)
    expected = values[0].astype(np.float64) @ values[1].astype(np.float64)
    error = np.abs(product.numpy() - expected).max() / np.abs(expected).max()
    return {"error": float(error), "gflops": 2 * MATRIX_SIZE**3 / min(seconds) / 1e9}


if __name__ == "__main__":
    _examine(multiply="multiply" in sys.argv)
