"""Choose a device, claim it and start TensorFlow on it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from orchestrator.config.placement import DeviceSettings
from orchestrator.devices.budget import usable_cores
from orchestrator.devices.quiet import hidden_messages, import_tensorflow
from orchestrator.errors import UserError


@dataclass(frozen=True)
class Device:
    description: str
    threads: int
    strategy: Any
    gpus: int = 0
    idle_gpus: list[str] = field(default_factory=list)

    def sample(self) -> dict[str, float]:
        return {"system/memory_mb": psutil.Process().memory_info().rss / 1e6}


@contextmanager
def use_device(settings: DeviceSettings, threads: int | None = None) -> Iterator[Device]:
    if settings.needs_gpu:
        raise UserError("No GPU was found.\nPass device=cpu.")
    tf = import_tensorflow()
    wanted = settings.threads or min(threads or usable_cores(), usable_cores())
    with hidden_messages(), suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
        tf.config.threading.set_inter_op_parallelism_threads(settings.cpu_replicas)
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas,
        )
        tf.config.list_logical_devices()
    strategy = tf.distribute.get_strategy()
    if settings.cpu_replicas > 1:
        strategy = tf.distribute.MirroredStrategy([f"CPU:{n}" for n in range(settings.cpu_replicas)])
    in_force = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
    yield Device(f"CPU, {in_force} threads", in_force, strategy)
