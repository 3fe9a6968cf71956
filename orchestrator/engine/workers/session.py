"""Start a run's device together with the team of workers that share the run."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import wrapt

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.schema import Config
from orchestrator.config.user_code import user_root
from orchestrator.engine.sharding.team import Alone, Team
from orchestrator.engine.workers.follower import THREADS, Follower, Surroundings
from orchestrator.engine.workers.network import LOOPBACK, free_port, join_workers
from orchestrator.engine.workers.watch import Watch
from orchestrator.runtime.cluster.slurm import point_out_idle_nodes
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.quiet import hidden_messages
from orchestrator.runtime.devices.session import Device, accept_assignment, reserve_device, use_device
from orchestrator.runtime.placement.workers import Room, find_room, threads_for_shards
from orchestrator.runtime.subprocesses.process import Parent, current_parent
from orchestrator.terminal import count, note

# They choose kernels, and so bits.
_PASSED_ON = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA", "NVIDIA_TF32_OVERRIDE", "PYTHONHASHSEED")


Workers = tuple[Device, Callable[[], Team | None]]


@contextlib.contextmanager
def use_workers(config: Config, recorded_threads: int | None) -> Iterator[Workers]:
    """The device, and what gives the team if batches are divided. `recorded_threads` are a resumed run's."""
    shard_threads = threads_for_shards(config, usable_cores())
    if config.device.workers == 1:
        if runtime.state.assigned is None:
            point_out_idle_nodes()
        with _taken(config, config.device, recorded_threads or shard_threads) as device:
            _point_out_idle_cores(config, device, usable_cores())
            yield device, functools.partial(_alone, config)
        return
    # Without shards, another number of workers changes the bits anyway, and may as well use all cores.
    kept = min(recorded_threads, usable_cores()) if recorded_threads and shard_threads else None
    threads = config.device.threads or kept or shard_threads
    with find_room(config, threads, _supervisor().is_restart) as room, _team_in(room, config) as workers:
        _point_out_idle_cores(config, workers[0], room.most_threads)
        yield workers


@contextlib.contextmanager
def _team_in(room: Room, config: Config) -> Iterator[Workers]:
    ray = room.ray
    actor = ray.remote(concurrency_groups=THREADS)(Follower)
    ranks = range(1, room.workers)
    followers = [actor.options(**room.actor_options(rank)).remote(rank, room.workers) for rank in ranks]
    warming = {rank: followers[rank - 1].warm_up.remote(_surroundings(config)) for rank in ranks}
    with contextlib.ExitStack() as stack:
        for follower in followers:
            stack.callback(ray.kill, follower)
        watch = stack.enter_context(contextlib.closing(Watch(ray, followers, _supervisor().restart, _abort)))
        settings = replace(config.device, workers=1, threads=room.threads, select=None)
        if room.gpus:
            ask = ray.remote(_own_gpus).options(**room.actor_options(0))
            accept_assignment(ray.get(ask.remote()))
        else:
            settings = replace(settings, kind="cpu")
        device = stack.enter_context(_taken(config, settings, None))
        if not followers:
            yield device, functools.partial(_alone, config)
            return
        joining: dict[int, Any] = {}

        def join(tf: Any) -> None:
            addresses = [(ray.util.get_node_ip_address(), free_port()), *watch.answers(warming).values()]
            if len({host for host, _ in addresses}) == 1:
                addresses = [(LOOPBACK, port) for _, port in addresses]
            for rank in ranks:
                joining[rank] = followers[rank - 1].join.remote(settings, device.threads, addresses)
            if not runtime.has_started():
                with hidden_messages():
                    runtime.start(tf, device.cards, 1, device.threads, 1)
            join_workers(addresses, 0)

        @functools.cache
        def team() -> Team:
            from orchestrator.engine.sharding.self_check import check_sums
            from orchestrator.engine.workers.ray_team import RayTeam

            joined = RayTeam(ray, followers, watch, joining, config.trainer.shards)
            check_sums(joined)
            return joined

        # A script imports TensorFlow itself. That draws from its random numbers, as it does on one worker.
        wrapt.register_post_import_hook(join, "tensorflow")
        yield replace(device, description=f"{room.workers} workers, each on {device.description}"), team


def _taken(config: Config, settings: DeviceSettings, threads: int | None) -> AbstractContextManager[Device]:
    return (reserve_device if config.script.path else use_device)(settings, threads)


def _supervisor() -> Parent:
    parent = current_parent()
    assert parent, "a run with several workers is started by `supervised`"
    return parent


def _own_gpus() -> list[str]:
    import ray

    return [str(gpu) for gpu in ray.get_gpu_ids()]


def _point_out_idle_cores(config: Config, device: Device, cores: int) -> None:
    """`cores` is what each worker could have."""
    is_default = config.trainer.shards and not config.device.threads and runtime.state.assigned is None
    if is_default and not device.cards and cores > device.threads:
        note(
            f"With shards, a worker has {count(device.threads, 'thread')} however many workers there are. "
            f"device.threads={cores} would use the idle cores, with other bits."
        )


def _alone(config: Config) -> Team | None:
    return Alone(config.trainer.shards) if config.trainer.shards else None


def _surroundings(config: Config) -> Surroundings:
    data = config.data
    names = [name for name in (data.source_function, data.transform, data.batch_transform) if name]
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return Surroundings(Path.cwd(), user_root(), names, variables)


def _abort() -> None:
    from orchestrator.compat.tensorflow_cluster import abort_collectives

    abort_collectives()
