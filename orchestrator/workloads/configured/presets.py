"""The pretrained encoder that a config names. Reading it needs no TensorFlow."""

import json
from dataclasses import replace

from orchestrator.config.checks import require, require_choice
from orchestrator.config.schema import Config
from orchestrator.config.targets import TARGET
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.presets.layouts import read_preset
from orchestrator.data.presets.preset import POOLINGS, Preset
from orchestrator.errors import UserError
from orchestrator.store.tracking import tags
from orchestrator.terminal import warn

_MODEL = "orchestrator.models.pretrained.model.pretrained"
_MOST_RATE_OF_A_VIT = 3e-4  # below the default for images
_TOWERS = tuple(f"orchestrator.tasks.{module}." for module in ("pairs", "similarity", "retrieval"))


def preset_for(config: Config, earlier: Preprocessor | None = None) -> Preset | None:
    """Return the config's encoder, if it has one. After `earlier`, it keeps that one's revision and files.

    Raises:
        UserError: The preset cannot be read, or the weights of the earlier run are another encoder's.
    """
    model = config.model
    kept = earlier.preset if earlier else None
    if model.get(TARGET) != _MODEL:
        if kept:
            raise UserError(f"That run's weights need model=pretrained model.preset={kept.name}")
        return None
    name = model.get("preset")
    revision = model.get("revision")
    if not name:
        raise UserError(
            "model=pretrained needs model.preset: hf://OWNER/NAME, a folder, or a keras-hub preset's name."
        )
    require_choice("model.pooling", model.get("pooling") or POOLINGS[0], POOLINGS)
    if (head_rate := model.get("head_rate")) is not None:
        require(isinstance(head_rate, int | float) and head_rate > 0, "model.head_rate", head_rate, "above 0")
    if earlier and not kept:
        raise UserError(f"That run has no pretrained encoder, so its weights do not suit {name}.")
    if not kept or name != kept.name:
        preset = read_preset(name, revision)
        if kept and preset.digest != kept.digest:
            raise UserError(f"That run started from {kept.name}, so its weights do not suit {name}.")
    elif revision and revision != kept.revision and _is_commit(revision):
        raise UserError(f"That run started from the revision {kept.revision} of {name}, not {revision}.")
    preset = kept or preset
    rate = config.optimizer["learning_rate"]
    if preset.backbone == "ViTBackbone" and rate > _MOST_RATE_OF_A_VIT and not config.trainer.freeze:
        warn(
            f"optimizer.learning_rate={rate:g} suits a ResNet, and may undo what a ViT has learned. Try 5e-5."
        )
    return replace(preset, joins_texts=not config.task[TARGET].startswith(_TOWERS))


def preset_tags(preset: Preset | None) -> dict[str, str | None]:
    if preset is None:
        return {}
    return {
        tags.PRESET_HASH: preset.digest,
        tags.PRESET_REVISION: preset.revision,
        tags.PRESET_FILES: json.dumps(preset.hashes),
    }


def _is_commit(revision: str) -> bool:
    return len(revision) == 40 and set(revision) <= set("0123456789abcdef")
