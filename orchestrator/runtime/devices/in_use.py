"""Which cards are behind the devices of a TensorFlow that the user's code has started."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.runtime.devices import discovery
from orchestrator.runtime.devices.gpu import Gpu


def physical_cards(names: Sequence[str], masks: Mapping[str, str]) -> list[Gpu]:
    """Return a card for each of TensorFlow's physical GPUs, given their names and the masks that it read."""
    everything = discovery.within({})
    expected = discovery.within(masks)
    if len(expected) != len(names):
        expected = everything
    if len(expected) != len(names):
        return discovery.named_gpus(names)
    # CUDA numbers the quickest model first unless CUDA_DEVICE_ORDER says otherwise, and NVML never does.
    cards: list[Gpu] = []
    for name, guess in zip(names, expected, strict=True):
        taken = {card.identity for card in cards}
        alike = [card for card in (*expected, *everything) if card.name == name]
        cards.append(next((card for card in alike if card.identity not in taken), guess))
    return cards


def logical_cards(tf: Any, physical: Sequence[Gpu]) -> list[Gpu]:
    """Return the card of `GPU:0`, `GPU:1` and so on. One that is divided comes several times."""
    by_device = dict(zip(tf.config.list_physical_devices("GPU"), physical, strict=True))
    visible = tf.config.get_visible_devices("GPU")
    cards = []
    for device, card in by_device.items():  # TensorFlow ignores the order in which they were made visible
        if device in visible:
            parts = tf.config.get_logical_device_configuration(device) or [device]
            cards += [card] * len(parts)
    return cards
