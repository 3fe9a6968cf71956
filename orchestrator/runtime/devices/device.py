"""Choose a run's device, claim it and start TensorFlow on it."""

import functools
import math
import os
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
from orchestrator.runtime.devices.gpu import Gpu, listed_gpus
from orchestrator.runtime.devices.in_use import logical_cards, physical_cards
from orchestrator.runtime.devices.loading import hidden_messages
from orchestrator.runtime.devices.memory import card_share, memory_cap
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.runtime.devices.replica_check import check_replica_sums
from orchestrator.terminal import byte_size, count, note, warn

NEW_PROCESS = "Start a new process; in a notebook, restart the kernel."

_USAGE_READERS = {"CUDA": nvidia.usage, "ROCm": amd.usage}


@dataclass(frozen=True)
class Device:
    description: str
    threads: int
    strategy: Any
    cards: Sequence[Gpu] = ()
    idle_gpus: Sequence[str] = ()
    _load: HostLoad = field(default_factory=HostLoad, repr=False)

    def sample(self) -> dict[str, float]:
        """Measure the use of the CPU since the last sample, this process's memory, and its cards' load."""
        values = self._load.sample()
        for number, card in enumerate(self.cards):
            read_usage = _USAGE_READERS.get(card.backend)
            if read_usage and (usage := read_usage(card)):
                values[f"system/gpu_{number}_percent"] = usage.busy_percent
                values[f"system/gpu_{number}_memory_mb"] = usage.used_bytes / 1e6
        return values


@contextmanager
def reserve_device(settings: DeviceSettings, threads: int | None = None) -> Iterator[Device]:
    """Claim a device as `use_device` does, for a script that starts TensorFlow itself.

    A script that is given cards chooses only among them. With no setting it chooses as under Python.
    """
    cards = discovery.gpus_for(settings)
    threads = _thread_count(settings, threads)
    with ExitStack() as stack:
        if settings.needs_gpu or not settings.may_use_gpu or state.is_worker:
            cards = _claim(cards, settings, stack)
            stack.enter_context(environment({"TF_FORCE_GPU_ALLOW_GROWTH": "true"}))
            # With no card found there may still be one that only TensorFlow knows, so nothing is masked.
            if cards or not settings.may_use_gpu or state.assigned == []:
                stack.enter_context(environment(discovery.mask_for(cards)))
                stack.enter_context(confined_to(cards))
        elif slurm.this_node() and discovery.user_masks():  # the other cards are other jobs'
            stack.enter_context(confined_to(cards))
        yield Device(describe(cards, settings, threads), threads, None, cards)


@contextmanager
def use_device(settings: DeviceSettings, threads: int | None = None) -> Iterator[Device]:
    """Claim a device and start TensorFlow. A resumed run's `threads` are kept where the machine allows."""
    with ExitStack() as stack:
        if runtime.has_started():
            in_force = _gpus_in_force(import_tensorflow())
            cards = _claim(in_force, settings, stack)
        else:
            in_force = cards = _start(settings, _thread_count(settings, threads), stack)
        tf = import_tensorflow()
        if not cards and settings.may_use_gpu:
            _explain_cpu(tf, settings)

        names = [f"GPU:{in_force.index(card)}" for card in cards] or _cpu_names(tf, settings.cpu_replicas)
        strategy = tf.distribute.get_strategy()
        if settings.deterministic:
            from orchestrator.compat.tensorflow import deterministic_ops

            stack.enter_context(deterministic_ops())
        if len(names) > 1:
            strategy = _mirrored(tf, tuple(names))
        elif in_force and names != ["GPU:0"]:
            stack.enter_context(tf.device(names[0]))

        threads = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
        if settings.threads and threads != settings.threads:
            warn(f"device.threads is unused: TensorFlow already runs {threads}. {NEW_PROCESS}")
        idle = []
        if not (cards or state.is_worker):
            idle = [gpu.name for gpu in discovery.visible_gpus()]
        yield Device(describe(cards, settings, threads), threads, strategy, cards, idle)


def describe(cards: Sequence[Gpu], settings: DeviceSettings, threads: int) -> str:
    if cards and card_share(settings) < 1:
        return f"{settings.gpus:.0%} of {listed_gpus(cards)}"
    if cards:
        return listed_gpus(cards)
    if settings.cpu_replicas > 1:
        return f"CPU ({count(threads, 'thread')}, {settings.cpu_replicas} replicas)"
    return f"CPU ({count(threads, 'thread')})"


def _thread_count(settings: DeviceSettings, recorded: int | None) -> int:
    cores = usable_cores()
    return settings.threads or min(recorded or cores, cores)


def _start(settings: DeviceSettings, threads: int, stack: ExitStack) -> list[Gpu]:
    found = discovery.gpus_for(settings)
    cards = _claim(found, settings, stack)
    mask = {}
    # With no card found there may still be one that only TensorFlow knows, so nothing is masked.
    if cards or not settings.may_use_gpu:
        mask = discovery.mask_for(cards)
    with environment(mask):
        tf = import_tensorflow()
        with hidden_messages():
            seen = runtime.gpu_names(tf)
        if len(seen) < len(cards):
            cards = []
        elif not found:
            cards = _claim(discovery.named_gpus(seen), settings, stack)
        with hidden_messages():
            runtime.start(tf, cards, threads, card_share(settings), settings.cpu_replicas)
    state.note_start(cards, gpus_hidden=not settings.may_use_gpu)
    return cards


def _gpus_in_force(tf: Any) -> list[Gpu]:
    if state.started_with is not None:
        return state.started_with
    physical = physical_cards(runtime.gpu_names(tf), os.environ)
    return list(dict.fromkeys(logical_cards(tf, physical)))


def _claim(gpus: list[Gpu], settings: DeviceSettings, stack: ExitStack) -> list[Gpu]:
    """Return the run's cards among `gpus`. They are its own until `stack` closes."""
    if not gpus or not settings.may_use_gpu:
        return []
    if state.is_worker:
        cards = state.assigned_among(gpus)
    else:
        cards = _claim_free(gpus, settings, stack)
    for card in cards:
        memory_cap(card, card_share(settings))  # refuses a share that is too small, before the slow import
    return cards


def _claim_free(gpus: list[Gpu], settings: DeviceSettings, stack: ExitStack) -> list[Gpu]:
    offered = claims.candidates(gpus, settings.select)
    least = most = math.ceil(settings.gpus or 1)
    if settings.kind == "multi_gpu" and not settings.gpus:
        most = len(offered)
        least = min(2, most)
    if least > len(offered):
        raise UserError(
            f"device.gpus={least} asks for more GPUs than there are: {listed_gpus(offered)}.\n"
            "Lower it, or leave it out to use all."
        )
    cards = stack.enter_context(claims.claim(offered, least=least, most=most, share=card_share(settings)))
    if len(cards) < len(gpus):
        note(f"Chose {', '.join(map(_with_free_memory, cards))} of {len(gpus)} GPUs.")
    elif settings.kind == "multi_gpu" and len(cards) == 1:
        note(f"device=multi_gpu has only {cards[0]} to use.")
    return cards


def _explain_cpu(tf: Any, settings: DeviceSettings) -> None:
    """Refuse the CPU where a GPU was asked for, and say why a GPU that is there goes unused."""
    if state.assigned == []:
        return
    advice = why_no_gpu(tf.sysconfig.get_build_info())
    reason = str(advice)
    if state.gpus_hidden and discovery.visible_gpus():
        reason = f"TensorFlow has started in this process without its GPUs.\n{NEW_PROCESS}"
    if settings.needs_gpu or state.assigned:
        raise UserError(f"This run needs a GPU. {reason}")
    if advice.has_gpu:
        warn(f"training on the CPU. {reason}")


# A second strategy would reuse the first one's collective keys and clash with it.
@functools.cache
def _mirrored(tf: Any, names: tuple[str, ...]) -> Any:
    strategy = tf.distribute.MirroredStrategy(list(names))
    check_replica_sums(tf, strategy)
    return strategy


def _cpu_names(tf: Any, replicas: int) -> list[str]:
    if len(tf.config.list_logical_devices("CPU")) < replicas:
        raise UserError(
            f"device.cpu_replicas={replicas} cannot apply once TensorFlow has started.\n{NEW_PROCESS}"
        )
    return [f"CPU:{number}" for number in range(replicas)]


def _with_free_memory(gpu: Gpu) -> str:
    if gpu.free_bytes:
        return f"{gpu} with {byte_size(gpu.free_bytes)} free"
    return str(gpu)
