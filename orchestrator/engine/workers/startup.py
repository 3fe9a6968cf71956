"""Start a run's device together with the team of workers that share the run."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import wrapt

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.schema import Config
from orchestrator.config.user_code import user_root
from orchestrator.engine.sharding.team import Alone, Team
from orchestrator.engine.workers.follower import THREADS, Follower, WorkerEnv, own_gpu_ids
from orchestrator.engine.workers.network import LOOPBACK, free_port, join_workers
from orchestrator.engine.workers.watch import Watch
from orchestrator.runtime.cluster.slurm import warn_idle_nodes
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.device import Device, reserve_device, use_device
from orchestrator.runtime.devices.loading import hidden_messages
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.placement.workers import PlacementGroup, place_workers, threads_for_shards
from orchestrator.runtime.subprocesses.process import current_parent
from orchestrator.terminal import count, note

# They choose kernels, and so bits.
_PASSED_ON = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA", "NVIDIA_TF32_OVERRIDE", "PYTHONHASHSEED")


Workers = tuple[Device, Callable[[], Team | None]]


@contextlib.contextmanager
def use_workers(config: Config, recorded_threads: int | None) -> Iterator[Workers]:
    """Yield the device, and a function that gives the team if batches are divided.

    Args:
        recorded_threads: Those of the run that is being resumed.
    """
    shard_threads = threads_for_shards(config, usable_cores())
    if config.device.workers == 1:
        if not state.is_worker:
            warn_idle_nodes()
        with _take_device(config, config.device, recorded_threads or shard_threads) as device:
            _note_idle_cores(config, device, usable_cores())
            yield device, functools.partial(_alone, config)
        return
    threads = shard_threads
    # Without shards, another number of workers changes the bits anyway, and may as well use all cores.
    if recorded_threads and shard_threads:
        threads = min(recorded_threads, usable_cores())
    supervisor = current_parent()
    assert supervisor, "a run with several workers is started by `supervised`"
    with (
        place_workers(config, config.device.threads or threads, supervisor.is_restart) as group,
        _team_in(group, config, supervisor.restart) as (device, team),
    ):
        _note_idle_cores(config, device, group.most_threads)
        yield device, team


@contextlib.contextmanager
def _team_in(group: PlacementGroup, config: Config, on_loss: Callable[[str], NoReturn]) -> Iterator[Workers]:
    ray = group.ray
    actor = ray.remote(concurrency_groups=THREADS)(Follower)
    followers = {}
    warming = {}
    with contextlib.ExitStack() as stack:
        for rank in range(1, group.workers):
            followers[rank] = actor.options(**group.actor_options(rank)).remote(rank, group.workers)
            stack.callback(ray.kill, followers[rank])
            warming[rank] = followers[rank].warm_up.remote(_worker_env(config))
        watch = stack.enter_context(contextlib.closing(Watch(ray, followers, on_loss)))
        settings = replace(config.device, workers=1, threads=group.threads, select=None)
        if group.gpus:
            ask = ray.remote(own_gpu_ids).options(**group.actor_options(0))
            state.assign_gpus(ray.get(ask.remote()))
        else:
            settings = replace(settings, kind="cpu")
        device = stack.enter_context(_take_device(config, settings))
        if not followers:
            yield device, functools.partial(_alone, config)
            return
        joining: dict[int, Any] = {}

        def join(tf: Any) -> None:
            addresses = [(ray.util.get_node_ip_address(), free_port()), *watch.answers(warming).values()]
            if len({host for host, _ in addresses}) == 1:
                addresses = [(LOOPBACK, port) for _, port in addresses]
            for rank, follower in followers.items():
                joining[rank] = follower.join.remote(replace(settings, threads=device.threads), addresses)
            if not runtime.has_started():
                with hidden_messages():
                    runtime.start(tf, device.cards, device.threads)
            join_workers(addresses, 0)

        @functools.cache
        def team() -> Team:
            from orchestrator.engine.sharding.self_check import check_sums
            from orchestrator.engine.workers.ray_team import RayTeam

            joined = RayTeam(followers, watch, joining, config.trainer.shards)
            check_sums(joined)
            return joined

        # A script imports TensorFlow itself. That draws from its random numbers, as it does on one worker.
        wrapt.register_post_import_hook(join, "tensorflow")
        yield replace(device, description=f"{group.workers} workers, each on {device.description}"), team


def _take_device(
    config: Config, settings: DeviceSettings, threads: int | None = None
) -> AbstractContextManager[Device]:
    if config.script.path:
        return reserve_device(settings, threads)
    return use_device(settings, threads)


def _note_idle_cores(config: Config, device: Device, cores: int) -> None:
    """Say so if shards leave idle some of the `cores` that each worker could have."""
    is_default = config.trainer.shards and not config.device.threads and not state.is_worker
    if is_default and not device.cards and cores > device.threads:
        note(
            f"With shards, a worker has {count(device.threads, 'thread')} however many workers there are. "
            f"device.threads={cores} would use the idle cores, with other bits."
        )


def _alone(config: Config) -> Team | None:
    if config.trainer.shards:
        return Alone(config.trainer.shards)
    return None


def _worker_env(config: Config) -> WorkerEnv:
    data = config.data
    names = [name for name in (data.source_function, data.transform, data.batch_transform) if name]
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return WorkerEnv(Path.cwd(), user_root(), names, variables)
