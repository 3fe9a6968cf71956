"""Choose a run's device, claim it and start TensorFlow on it."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.cluster import slurm
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.devices import amd, claims, discovery, nvidia, runtime
from orchestrator.runtime.devices.advice import why_no_gpu
from orchestrator.runtime.devices.budget import HostLoad, usable_cores
from orchestrator.runtime.devices.confinement import confined_to
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.memory import memory_cap
from orchestrator.runtime.devices.quiet import hidden_messages, import_tensorflow
from orchestrator.runtime.devices.replica_check import check_replica_sums
from orchestrator.terminal import byte_size, count, note, warn

NEW_PROCESS = "Start a new process; in a notebook, restart the kernel."


@dataclass(frozen=True)
class Device:
    description: str
    threads: int
    strategy: Any
    cards: Sequence[Gpu] = ()
    idle_gpus: list[str] = field(default_factory=list)
    _load: HostLoad = field(default_factory=HostLoad, repr=False)

    def sample(self) -> dict[str, float]:
        """The use of the CPU since the last sample, this process's memory, and its cards' load."""
        values = self._load.sample()
        for number, card in enumerate(self.cards):
            vendor = amd if card.backend == "ROCm" else nvidia
            if card.backend != "plug-in" and (usage := vendor.usage(card)):
                values[f"system/gpu_{number}_percent"] = usage.busy_percent
                values[f"system/gpu_{number}_memory_mb"] = usage.used_bytes / 1e6
        return values


def accept_assignment(gpu_ids: Sequence[str]) -> None:
    """Make this a sweep's worker. Ray has chosen its GPUs, and they are claimed already."""
    runtime.state.assigned = list(gpu_ids)


@contextmanager
def reserve_device(settings: DeviceSettings, threads: int | None = None) -> Iterator[Device]:
    """Like `use_device`, for a script that starts TensorFlow itself.

    A script that is given cards chooses only among them. With no setting it chooses as under Python.
    """
    cards = discovery.visible_gpus() if settings.may_use_gpu else []
    threads = settings.threads or min(threads or usable_cores(), usable_cores())
    with ExitStack() as stack:
        if settings.needs_gpu or not settings.may_use_gpu or runtime.state.assigned is not None:
            cards = stack.enter_context(_chosen(cards, settings))
            for card in cards:
                memory_cap(card, settings.gpus or 1)  # refuses a share that is too small
            stack.enter_context(environment({"TF_FORCE_GPU_ALLOW_GROWTH": "true"}))
            # With no card found there may still be one that only TensorFlow knows, so nothing is masked.
            if cards or not settings.may_use_gpu or runtime.state.assigned == []:
                stack.enter_context(environment(discovery.mask_for(cards)))
                stack.enter_context(confined_to(cards))
        elif slurm.this_node() and discovery.user_masks():  # the other cards are other jobs'
            stack.enter_context(confined_to(cards))
        yield Device(describe(cards, settings, threads), threads, None, cards)


@contextmanager
def use_device(settings: DeviceSettings, threads: int | None = None) -> Iterator[Device]:
    """`threads` is the count of a run being resumed, which is kept where the machine allows."""
    wanted_threads = settings.threads or min(threads or usable_cores(), usable_cores())
    with ExitStack() as stack:
        if runtime.has_started():
            tf = import_tensorflow()
            in_force = _gpus_in_force(tf)
            cards = stack.enter_context(_chosen(in_force, settings))
        else:
            in_force = cards = _start(settings, wanted_threads, stack)
            tf = import_tensorflow()
        if not cards and settings.may_use_gpu:
            _explain_cpu(tf, settings)
        names = [f"GPU:{in_force.index(card)}" for card in cards] or _cpu_names(tf, settings.cpu_replicas)
        if in_force and len(names) == 1 and names != ["GPU:0"]:
            stack.enter_context(tf.device(names[0]))
        if settings.deterministic:
            from orchestrator.compat.tensorflow import deterministic_ops

            stack.enter_context(deterministic_ops())
        strategy = _mirrored(tf, tuple(names)) if len(names) > 1 else tf.distribute.get_strategy()
        used_threads = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
        if settings.threads and used_threads != settings.threads:
            warn(f"device.threads is unused: TensorFlow already runs {used_threads}. {NEW_PROCESS}")
        idle = (
            []
            if cards or runtime.state.assigned is not None
            else [gpu.name for gpu in discovery.visible_gpus()]
        )
        yield Device(describe(cards, settings, used_threads), used_threads, strategy, cards, idle)


def _start(settings: DeviceSettings, threads: int, stack: ExitStack) -> list[Gpu]:
    found = discovery.visible_gpus() if settings.may_use_gpu else []
    cards = stack.enter_context(_chosen(found, settings))
    for card in cards:
        memory_cap(card, settings.gpus or 1)  # refuses a share that is too small, before the slow import
    # With no card found there may still be one that only TensorFlow knows, so nothing is masked.
    mask = discovery.mask_for(cards) if cards or not settings.may_use_gpu else {}
    with environment(mask):
        tf = import_tensorflow()
        with hidden_messages():
            seen = runtime.gpu_names(tf)
        if len(seen) < len(cards):
            cards = []
        elif not found:
            cards = stack.enter_context(_chosen(discovery.named_gpus(seen), settings))
        with hidden_messages():
            runtime.start(tf, cards, min(settings.gpus or 1, 1), threads, settings.cpu_replicas)
    runtime.state.started_with, runtime.state.gpus_hidden = cards, not settings.may_use_gpu
    return cards


def _gpus_in_force(tf: Any) -> list[Gpu]:
    if runtime.state.started_with is not None:
        return runtime.state.started_with
    physical, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    known = discovery.visible_gpus()
    if len(known) != len(physical):
        known = discovery.named_gpus(runtime.gpu_names(tf))
    return [gpu for gpu, device in zip(known, physical, strict=True) if device in visible]


@contextmanager
def _chosen(gpus: list[Gpu], settings: DeviceSettings) -> Iterator[list[Gpu]]:
    if not gpus or not settings.may_use_gpu:
        yield []
    elif runtime.state.assigned is not None:
        yield [gpu for gpu in gpus if gpu.mask_entry in runtime.state.assigned]
    else:
        offered = claims.candidates(gpus, settings.select)
        least = most = math.ceil(settings.gpus or 1)
        if settings.kind == "multi_gpu" and not settings.gpus:
            least, most = min(2, len(offered)), len(offered)
        if least > len(offered):
            raise UserError(
                f"device.gpus={least} asks for more GPUs than there are: {', '.join(map(str, offered))}.\n"
                "Lower it, or leave it out to use all."
            )
        with claims.claim(offered, least=least, most=most, share=min(settings.gpus or 1, 1)) as cards:
            if len(cards) < len(gpus):
                note(f"Chose {', '.join(map(_with_free_memory, cards))} of {len(gpus)} GPUs.")
            elif settings.kind == "multi_gpu" and len(cards) == 1:
                note(f"device=multi_gpu has only {cards[0]} to use.")
            yield cards


def _explain_cpu(tf: Any, settings: DeviceSettings) -> None:
    """Refuse the CPU where a GPU was asked for, and say why a GPU that is there goes unused."""
    if runtime.state.assigned == []:
        return
    advice = why_no_gpu(tf.sysconfig.get_build_info())
    reason = str(advice)
    if runtime.state.gpus_hidden and discovery.visible_gpus():
        reason = f"TensorFlow has started in this process without its GPUs.\n{NEW_PROCESS}"
    if settings.needs_gpu or runtime.state.assigned:
        raise UserError(f"This run needs a GPU. {reason}")
    if advice.has_gpu:
        warn(f"training on the CPU. {reason}")


@functools.cache
def _mirrored(tf: Any, names: tuple[str, ...]) -> Any:
    """Cached, because a second strategy would reuse the first one's collective keys and clash with it."""
    strategy = tf.distribute.MirroredStrategy(list(names))
    check_replica_sums(tf, strategy)
    return strategy


def _cpu_names(tf: Any, replicas: int) -> list[str]:
    if len(tf.config.list_logical_devices("CPU")) < replicas:
        raise UserError(
            f"device.cpu_replicas={replicas} cannot apply once TensorFlow has started.\n{NEW_PROCESS}"
        )
    return [f"CPU:{number}" for number in range(replicas)]


def describe(cards: Sequence[Gpu], settings: DeviceSettings, threads: int) -> str:
    if cards:
        share = f"{settings.gpus:.0%} of " if settings.gpus and settings.gpus < 1 else ""
        return share + ", ".join(map(str, cards))
    replicas = f", {settings.cpu_replicas} replicas" if settings.cpu_replicas > 1 else ""
    return f"CPU ({count(threads, 'thread')}{replicas})"


def _with_free_memory(gpu: Gpu) -> str:
    return f"{gpu} with {byte_size(gpu.free_bytes)} free" if gpu.free_bytes else str(gpu)
