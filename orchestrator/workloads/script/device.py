"""Follow a script as it starts TensorFlow: cap its share of a card, and find the cards that it uses."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.compat.patches import Patches
from orchestrator.compat.process_environment import real_variables
from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.devices import discovery, runtime
from orchestrator.runtime.devices.advice import why_no_gpu
from orchestrator.runtime.devices.device import NEW_PROCESS, Device, describe
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.in_use import logical_cards, physical_cards
from orchestrator.runtime.devices.memory import cap_memory, card_share
from orchestrator.runtime.devices.process_state import state
from orchestrator.terminal import note, warn


class ScriptDevice:
    """What a script computes on, which may be less or other than what was planned.

    Args:
        on_change: Is given the device whenever more is known of it.
    """

    def __init__(
        self, planned: Device, settings: DeviceSettings, on_change: Callable[[Device], None]
    ) -> None:
        self._planned = planned
        self._settings = settings
        self._on_change = on_change
        self._share = card_share(settings)
        self._masks: Mapping[str, str] | None = None  # as the driver has read them
        self._logical: list[Gpu] | None = None  # None until TensorFlow has started
        self._used: dict[Gpu, None] = {}  # in the order of their first use
        self._described = planned.description
        self._is_capped = False

    def follow(self, patches: Patches, tf: Any) -> None:
        """Watch TensorFlow start. Call this once the script has imported it."""
        from orchestrator.compat import tensorflow_devices

        tensorflow_devices.before_listing_devices(patches, self._read_masks)
        tensorflow_devices.around_start(patches, lambda: self._starting(tf))
        if self._share < 1:
            tensorflow_devices.start_before_sessions(patches)

    def check(self, tf: Any) -> None:
        """Start TensorFlow if the script has not, and record the devices that it has.

        Raises:
            UserError: The run needs a GPU or a cap on its memory, and TensorFlow has started without.
        """
        has_gpu = bool(tf.config.list_logical_devices("GPU"))
        if not has_gpu and self._needs_gpu(tf):
            raise UserError(f"This run needs a GPU. {self._why_cpu(tf)}")
        if has_gpu and self._share < 1 and not self._is_capped:
            raise UserError(
                f"device.gpus={self._share:g} cannot cap the memory once TensorFlow has started.\n"
                f"Leave it out, or put the call in a script for the command run. {NEW_PROCESS}"
            )
        if self._logical is not None:
            return
        self._logical = logical_cards(tf, self._physical(tf))
        if self._planned.cards and not has_gpu:
            warn(f"training on the CPU. {self._why_cpu(tf)}")
        self._record(self._logical)

    def note_variables(self, tf: Any, variables: Iterable[Any]) -> None:
        """Record that the script trains where these Keras variables are."""
        places = {tf.DeviceSpec.from_string(variable.value.device) for variable in variables}
        if places:
            self._note_use({place.device_index for place in places if place.device_type == "GPU"})

    def note_allocations(self, tf: Any) -> None:
        """Record the GPUs whose memory has been used, for training whose variables we do not know."""
        numbers = range(len(self._logical or ()))
        with contextlib.suppress(ValueError):  # a plug-in's device may keep no statistics
            peaks = [tf.config.experimental.get_memory_info(f"GPU:{number}")["peak"] for number in numbers]
            self._note_use({number for number in numbers if peaks[number]})

    def _read_masks(self) -> None:
        self._masks = real_variables(discovery.MASKS)

    @contextlib.contextmanager
    def _starting(self, tf: Any) -> Iterator[None]:
        from orchestrator.compat.tensorflow_devices import logical_devices_forgotten

        with logical_devices_forgotten():
            if self._share < 1:
                devices = tf.config.list_physical_devices("GPU")
                for device, card in zip(devices, self._physical(tf), strict=True):
                    if device in tf.config.get_visible_devices("GPU"):
                        cap_memory(tf, device, card, self._share)
                self._is_capped = True
            yield
        self.check(tf)

    def _physical(self, tf: Any) -> list[Gpu]:
        names = runtime.gpu_names(tf)
        if self._masks is None:  # TensorFlow had started before the run
            self._read_masks()
        # The planned cards have the numbers that the user knows them by.
        planned = {card.identity: card for card in self._planned.cards}
        return [planned.get(card.identity, card) for card in physical_cards(names, self._masks or {})]

    def _needs_gpu(self, tf: Any) -> bool:
        # A trial that has a GPU only because there was one may still choose the CPU.
        return self._settings.needs_gpu or bool(state.assigned and not self._how_hidden(tf))

    def _why_cpu(self, tf: Any) -> str:
        if how := self._how_hidden(tf):
            return f"The script hides every GPU with {how}.\nRemove that, or pass device=cpu."
        return str(why_no_gpu(tf.sysconfig.get_build_info()))

    def _how_hidden(self, tf: Any) -> str | None:
        if tf.config.list_physical_devices("GPU"):
            return "tf.config.set_visible_devices"
        if self._planned.cards and self._masks and not discovery.within(self._masks):
            name, mask = next(iter(self._masks.items()))
            return f"{name}={mask}"
        return None

    def _note_use(self, numbers: set[int]) -> None:
        if self._logical:
            for number in sorted(numbers):
                self._used[self._logical[number]] = None
            self._record(self._used)

    def _record(self, cards: Iterable[Gpu]) -> None:
        if self._settings.workers > 1:
            return  # each worker has one card, and the description is the team's
        cards = list(dict.fromkeys(cards))
        description = describe(cards, self._settings, self._planned.threads)
        if description != self._described and self._logical:
            note(f"The script uses {description}.")
        self._described = description
        self._on_change(replace(self._planned, description=description, cards=cards))
