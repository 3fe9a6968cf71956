"""Start a run's device together with the team of workers that share the run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator.cluster.slurm import point_out_idle_nodes
from orchestrator.config.schema import Config
from orchestrator.config.user_code import user_root
from orchestrator.devices import runtime
from orchestrator.devices.budget import usable_cores
from orchestrator.devices.session import Device, accept_assignment, reserve_device, use_device
from orchestrator.terminal import count, note
from orchestrator.training.distributed.team import Alone, Team
from orchestrator.workers.follower import THREADS, Follower, Surroundings
from orchestrator.workers.network import LOOPBACK, free_port, join_workers
from orchestrator.workers.placement import Room, find_room, threads_for_shards
from orchestrator.workers.process import current_parent
from orchestrator.workers.watch import Watch

# They choose kernels, and so bits.
_PASSED_ON = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA", "NVIDIA_TF32_OVERRIDE", "PYTHONHASHSEED")


@contextlib.contextmanager
def use_workers(config: Config, recorded_threads: int | None) -> Iterator[tuple[Device, Team | None]]:
    """The device, and the team if batches are divided. `recorded_threads` are those of a resumed run."""
    shard_threads = threads_for_shards(config, usable_cores())
    if config.device.workers == 1:
        if runtime.state.assigned is None:
            point_out_idle_nodes()
        take_device = reserve_device if config.script.path else use_device
        with take_device(config.device, recorded_threads or shard_threads) as device:
            _point_out_idle_cores(config, device, usable_cores())
            yield device, _alone(config)
        return
    parent = current_parent()
    assert parent, "a run with several workers is started by `supervised`"
    # Without shards, another number of workers changes the bits anyway, and may as well use all cores.
    kept = min(recorded_threads, usable_cores()) if recorded_threads and shard_threads else None
    threads = config.device.threads or kept or shard_threads
    with find_room(config, threads, parent.is_restart) as room, _team_in(room, config) as (device, team):
        _point_out_idle_cores(config, device, room.most_threads)
        yield device, team


@contextlib.contextmanager
def _team_in(room: Room, config: Config) -> Iterator[tuple[Device, Team | None]]:
    ray, parent = room.ray, current_parent()
    assert parent
    actor = ray.remote(concurrency_groups=THREADS)(Follower)
    followers = [
        actor.options(**room.actor_options(rank)).remote(rank, room.workers)
        for rank in range(1, room.workers)
    ]
    warming = {rank: each.warm_up.remote(_surroundings(config)) for rank, each in enumerate(followers, 1)}
    with contextlib.ExitStack() as stack:
        for follower in followers:
            stack.callback(ray.kill, follower)
        watch = stack.enter_context(contextlib.closing(Watch(ray, followers, parent.restart, _abort)))
        settings = replace(config.device, workers=1, threads=room.threads, select=None)
        if room.gpus:
            ask = ray.remote(lambda: sys.modules["ray"].get_gpu_ids()).options(**room.actor_options(0))
            accept_assignment([str(gpu) for gpu in ray.get(ask.remote())])
        else:
            settings = replace(settings, kind="cpu")
        device = stack.enter_context(use_device(settings))
        if not followers:
            yield device, _alone(config)
            return
        from orchestrator.workers.ray_team import RayTeam, raise_if_failure

        addresses = [(ray.util.get_node_ip_address(), free_port()), *watch.answers(warming).values()]
        if len({host for host, _ in addresses}) == 1:
            addresses = [(LOOPBACK, port) for _, port in addresses]
        joining = {
            rank: follower.join.remote(settings, device.threads, addresses)
            for rank, follower in enumerate(followers, 1)
        }
        join_workers(addresses, 0)
        hardware = watch.answers(joining)
        for rank, answer in hardware.items():
            raise_if_failure(answer, rank)
        described = replace(device, description=f"{room.workers} workers, each on {device.description}")
        yield described, RayTeam(ray, followers, watch, list(hardware.values()), config.trainer.shards)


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
