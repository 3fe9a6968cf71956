"""Check the machine, TensorFlow's devices, the tracking store and Ray. TensorFlow stays in a subprocess."""

import os
import platform
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import psutil

from orchestrator.errors import UserError
from orchestrator.runtime.cluster import ray_job, slurm
from orchestrator.runtime.cluster.connection import connect, is_cluster
from orchestrator.runtime.cluster.remote import live_nodes, on_every_node
from orchestrator.runtime.devices import amd, capability, discovery, nvidia
from orchestrator.runtime.devices.advice import cuda_version, why_no_gpu, why_start_failed
from orchestrator.runtime.devices.budget import usable_cores, usable_memory
from orchestrator.runtime.devices.probe import Probe, probe_tensorflow
from orchestrator.store.tracking.connection import store_at
from orchestrator.store.tracking.sqlite import SqliteStore
from orchestrator.store.tracking.store import describe
from orchestrator.terminal import byte_size, duration

# Allows for TF32, the default on recent GPUs, which keeps only 10 bits of the mantissa.
LARGEST_ERROR = 5e-3


@dataclass(frozen=True)
class Check:
    topic: str
    status: Literal["ok", "problem"]
    message: str
    fix: str | None = None


def examine(tracking_uri: str | None, ray_address: str | None) -> Iterator[Check]:
    yield from check_machine()
    yield from check_tensorflow(probe_tensorflow(multiply=True))
    yield check_store(tracking_uri)
    yield check_ray(ray_address)


def check_machine() -> Iterator[Check]:
    yield Check("system", "ok", f"{platform.platform(terse=True)}, Python {platform.python_version()}")
    if job := slurm.job():
        where = "outside its nodes"
        if node := slurm.this_node():
            where = f"on its node {node}"
        yield Check("slurm", "ok", f"job {job}, {where}")
    yield Check("cpu", "ok", f"{usable_cores()} of {os.cpu_count()} cores usable ({platform.machine()})")
    free = min(psutil.virtual_memory().available, usable_memory())
    yield Check("memory", "ok", f"{byte_size(usable_memory())} usable, {byte_size(free)} free")
    if driver := nvidia.driver():
        cuda = f"{driver.cuda[0]}.{driver.cuda[1]}"
        yield Check("driver", "ok", f"NVIDIA {driver.version}, for CUDA up to {cuda}")
    if version := amd.driver_version():
        yield Check("driver", "ok", f"amdgpu {version}")
    for card in discovery.all_cards():
        message = str(card)
        if card.integrated:
            message += ", integrated"
        if card.capability:
            message += f", compute capability {capability.listed([card.capability])}"
        if card.total_bytes:
            message += f", {byte_size(card.free_bytes or 0)} of {byte_size(card.total_bytes)} free"
        yield Check("gpu", "ok", message)
    for mask in discovery.user_masks():
        yield Check("gpu", "ok", f"masked by {mask}")


def check_tensorflow(probe: Probe) -> Iterator[Check]:
    if probe.version:
        build = probe.build
        target = "the CPU"
        if build.get("is_cuda_build"):
            target = f"CUDA {cuda_version(build) or ''}".strip()
        elif build.get("is_rocm_build"):
            target = "ROCm"
        if probe.capabilities:
            target += f" and compute capabilities {capability.listed(probe.capabilities)}"
        yield Check("tensorflow", "ok", f"{probe.version}, built for {target}")
    for card in discovery.visible_gpus():
        if unfit := capability.mismatch(card, probe.capabilities):
            yield Check("tensorflow", "problem", unfit.cause, unfit.fix)
    if probe.gpus:
        yield Check("tensorflow", "ok", f"sees {', '.join(probe.gpus)}")
    elif not probe.failure:
        advice = why_no_gpu(probe.build, probe.log)
        message = f"sees no GPU. {advice.cause}"
        if advice.has_gpu:
            yield Check("tensorflow", "problem", message, advice.fix)
        else:
            yield Check("tensorflow", "ok", message)
    yield from map(_check_product, probe.products)
    if probe.failure and (known := why_start_failed(probe.log)):
        yield Check("tensorflow", "problem", known.cause, known.fix)
    elif probe.failure:
        last_lines = "\n".join(probe.log.strip().splitlines()[-3:])
        message = f"{probe.failure} while {probe.stage}\n{last_lines}".strip()
        yield Check("tensorflow", "problem", message, _crash_fix(probe))


def check_store(uri: str | None) -> Check:
    """Check a store without writing to it. One that is absent stays so."""
    try:
        store = store_at(uri)
        store.check()
        if isinstance(store, SqliteStore):
            place = next(path for path in (store.database, *store.database.parents) if path.exists())
            if not os.access(place, os.W_OK):
                raise UserError(f"{place} is not writable.\nWork in another folder, or pass tracking.uri=...")
            if not store.exists:
                return Check("tracking", "ok", f"{store.shown_uri} will be created by the first run")
        store.client.search_experiments(max_results=1)
    except Exception as error:
        return _problem("tracking", error, "Pass another tracking.uri.")
    return Check("tracking", "ok", f"{store.shown_uri} answers")


def check_ray(address: str | None) -> Check:
    started = time.monotonic()
    try:
        with connect(address, cores=1) as ray:
            on_every_node(ray, usable_cores)  # also shows that each node has this package
            nodes = len(live_nodes(ray))
            held = ray.cluster_resources()
    except Exception as error:
        return _problem("ray", error, "Reinstall Ray, and check that /tmp and /dev/shm have room.")
    address = address or ray_job.address()
    if is_cluster(address):
        size = f"{nodes} nodes, {held.get('CPU', 0):.0f} cores and {held.get('GPU', 0):.0f} GPUs"
        where = f"in Slurm job {slurm.job()}"
        if address:
            where = f"at {address}"
        return Check("ray", "ok", f"{ray.__version__} {where}: {size}")
    took = duration(time.monotonic() - started)
    return Check("ray", "ok", f"{ray.__version__} started and ran a task in {took}")


def _check_product(product: dict) -> Check:
    device = product["device"]
    fix = "Update the driver, and check that this TensorFlow supports the device. Until then pass device=cpu."
    if "failure" in product:
        return Check("product", "problem", f"{device} failed: {product['failure']}", fix)
    error = product["error"]
    if error <= LARGEST_ERROR:  # never true of NaN
        return Check("product", "ok", f"{device}: {product['gflops']:,.0f} GFLOP/s, error {error:.0e}")
    return Check("product", "problem", f"{device} gives wrong results (error {error:.0e})", fix)


def _crash_fix(probe: Probe) -> str:
    if "SIGILL" in (probe.failure or ""):
        return "This CPU lacks instructions that TensorFlow uses, such as AVX. Use another machine or build."
    if discovery.has_plug_in():
        return "A device plug-in may not fit this TensorFlow. Uninstall it (tensorflow-metal, for one)."
    if probe.version:
        return "Update the GPU's driver, or pass device=cpu."
    return "Run: pip install --force-reinstall tensorflow"


def _problem(topic: str, error: Exception, fallback_fix: str) -> Check:
    if not isinstance(error, UserError):
        return Check(topic, "problem", describe(error), fallback_fix)
    cause, _, fix = str(error).partition("\n")
    return Check(topic, "problem", cause, fix or None)
