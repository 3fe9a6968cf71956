"""Keep a script on the cards that its run was given, whatever it writes into `CUDA_VISIBLE_DEVICES`.

The script sees a machine that has only those cards. It reads back what it wrote.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.compat.patches import permanent
from orchestrator.compat.process_environment import Variables, variables_translated
from orchestrator.compat.script_loading import calling_in_children
from orchestrator.runtime.cluster.slurm import CUDA_MASK, HIP_MASK, ROCR_MASK
from orchestrator.runtime.devices import discovery
from orchestrator.runtime.devices.gpu import Gpu, listed_gpus
from orchestrator.terminal import count, note

# Another order would make the indices in the run's own mask name other cards.
_VARIABLES = (*discovery.MASKS, "CUDA_DEVICE_ORDER")


@contextlib.contextmanager
def confined_to(cards: Sequence[Gpu]) -> Iterator[None]:
    """Confine this process and its children. Enter this once the environment has the mask for `cards`."""
    with (
        variables_translated(_VARIABLES, _Confinement(cards).real_values),
        calling_in_children(functools.partial(_confine_child, cards)),
    ):
        yield


def _confine_child(cards: Sequence[Gpu]) -> None:
    """Confine a spawned child, which runs the top of the script again and may choose a card too."""
    confinement = _Confinement(cards, is_quiet=True)
    permanent.enter_context(variables_translated(_VARIABLES, confinement.real_values))


@dataclass
class _Confinement:
    cards: Sequence[Gpu]
    is_quiet: bool = False
    _given: Variables = field(default_factory=lambda: {name: os.environ.get(name) for name in _VARIABLES})
    _explained: set[str] = field(default_factory=set)

    def real_values(self, written: Variables) -> Variables:
        if not self.cards:
            return self._given
        names = [CUDA_MASK]
        if self.cards[0].backend == "ROCm":
            names = [HIP_MASK, CUDA_MASK, ROCR_MASK]
        for name in names:
            mask = written[name]
            if mask is not None and mask != self._given[name]:
                return {**self._given, **discovery.mask_for(self._chosen(name, mask))}
        return self._given

    def _chosen(self, name: str, mask: str) -> list[Gpu]:
        """Return the cards for a mask. An entry that names none of the run's cards takes a spare one."""
        entries = _valid_entries(mask)
        named = [self._card_named(entry) for entry in entries]
        chosen: list[Gpu] = []
        for entry, card in zip(entries, named, strict=True):
            if card is None:
                spare = [each for each in self._in_turn(entry) if each not in named + chosen]
                chosen += spare[:1]
            elif card not in chosen:
                chosen.append(card)
        if None in named and not self.is_quiet and mask not in self._explained:
            self._explained.add(mask)
            note(
                f"The script sets {name}={mask}, and its run has {count(len(self.cards), 'GPU')}. "
                f"That now stands for {listed_gpus(chosen)}."
            )
        return chosen

    def _card_named(self, entry: str) -> Gpu | None:
        index = discovery.index_in(entry)
        if index is None:
            return next((card for card in self.cards if card.identity.startswith(entry)), None)
        if index < len(self.cards):
            return self.cards[index]
        return None

    def _in_turn(self, entry: str) -> list[Gpu]:
        """Return the cards from this index on, so that children with the masks 2 and 3 get different ones."""
        first = (discovery.index_in(entry) or 0) % len(self.cards)
        return [*self.cards[first:], *self.cards[:first]]


def _valid_entries(mask: str) -> list[str]:
    """Split a mask. As in the drivers, it ends at an entry such as -1, which can name no card."""
    entries = []
    for entry in map(str.strip, mask.split(",")):
        if discovery.index_in(entry) is None and not entry.startswith(("GPU-", "MIG-")):
            break
        entries.append(entry)
    return entries
