"""Which GPUs this process may use, found without starting TensorFlow."""

import importlib.metadata
import os
import re
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.config.placement import DeviceSettings
from orchestrator.runtime.cluster.slurm import CUDA_MASK, HIP_MASK, ROCR_MASK, complete_gpu_masks
from orchestrator.runtime.devices import amd, nvidia
from orchestrator.runtime.devices.gpu import Gpu

PLUG_IN_MASK = "DML_VISIBLE_DEVICES"
MASKS = (CUDA_MASK, HIP_MASK, ROCR_MASK, PLUG_IN_MASK)
NO_GPU_MASK = dict.fromkeys((CUDA_MASK, HIP_MASK, PLUG_IN_MASK), "-1")

_INTEGRATED_NAME = re.compile(r"U?HD Graphics|Iris|Radeon(\(TM\))? (Vega \d+ |\d+M )?Graphics|METAL")


def all_cards() -> list[Gpu]:
    """Return every NVIDIA and AMD card with a driver, whatever the mask and TensorFlow's build."""
    return [*nvidia.cards(), *amd.cards()]


def visible_gpus() -> list[Gpu]:
    """Return the cards of the installed TensorFlow's back end, within the user's mask and in its order."""
    complete_gpu_masks()  # before TensorFlow looks, which would take the cards of other Slurm jobs
    return within(os.environ)


def gpus_for(settings: DeviceSettings) -> list[Gpu]:
    if settings.may_use_gpu:
        return visible_gpus()
    return []


def within(masks: Mapping[str, str]) -> list[Gpu]:
    """Return the cards that a process with these environment variables would see."""
    if is_installed("tensorflow-rocm"):
        by_runtime = _masked(amd.cards(), masks.get(ROCR_MASK))
        # HIP counts within the runtime's mask, and reads CUDA's when it has none of its own.
        renumbered = [replace(gpu, mask_entry=str(gpu.index)) for gpu in by_runtime]
        return _masked(renumbered, masks.get(HIP_MASK, masks.get(CUDA_MASK)))
    cards = [replace(card, unmasked_index=card.index) for card in nvidia.cards()]
    return _masked(cards, masks.get(CUDA_MASK))


def named_gpus(names: Sequence[str]) -> list[Gpu]:
    """Describe GPUs that only TensorFlow can list, such as a plug-in's. It has applied their mask already."""
    entries = [entry for entry in os.environ.get(PLUG_IN_MASK, "").split(",") if entry]
    if len(entries) != len(names):
        entries = [str(index) for index in range(len(names))]
    gpus = []
    for index, name in enumerate(names):
        integrated = bool(_INTEGRATED_NAME.search(name))
        gpus.append(Gpu("plug-in", index, name, f"plugin{entries[index]}", str(index), integrated=integrated))
    return gpus


def mask_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the variables that narrow the user's mask to these GPUs."""
    if not gpus:
        return NO_GPU_MASK
    entries = ",".join(gpu.mask_entry for gpu in gpus)
    if gpus[0].backend == "ROCm":
        return {CUDA_MASK: entries, HIP_MASK: entries}
    return {CUDA_MASK: entries}  # Ray numbers a plug-in's GPUs by this variable too


def user_masks() -> list[str]:
    return [f"{name}={os.environ[name]}" for name in MASKS if name in os.environ]


def has_plug_in() -> bool:
    folder = Path(sysconfig.get_path("platlib"), "tensorflow-plugins")
    return any(file.suffix in (".so", ".dylib", ".dll") for file in folder.glob("*"))


def is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _masked(cards: list[Gpu], mask: str | None) -> list[Gpu]:
    if mask is None:
        return [replace(card, index=index) for index, card in enumerate(cards)]
    kept: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        matches = [card for card in cards if _names(entry, card)]
        if entry.startswith("MIG-") and cards:
            # A slice of a card is a device of its own, with memory that is not the card's.
            matches = [Gpu("CUDA", 0, f"{cards[0].name} slice", entry, entry, capability=cards[0].capability)]
        # As in the drivers, the first entry that names no single card ends the list.
        if len(matches) != 1:
            break
        if earlier := next((gpu for gpu in kept if gpu.identity == matches[0].identity), None):
            # CUDA refuses a mask that names a card twice, unless once by index and once by UUID.
            if (index_in(entry) is None) == (index_in(earlier.mask_entry) is None):
                return []
            break
        # Keep the entry as the user wrote it, so that any mask we build from it stays within theirs.
        kept.append(replace(matches[0], index=len(kept), mask_entry=entry))
    return kept


def _names(entry: str, card: Gpu) -> bool:
    return index_in(entry) == card.index or bool(re.match("GPU-.", entry) and entry in card.identity)


def index_in(entry: str) -> int | None:
    """Read a mask's entry as an index. CUDA takes the leading digits, and ignores the rest."""
    if digits := re.match(r"\+?[0-9]+", entry):
        return int(digits[0])
    return None
