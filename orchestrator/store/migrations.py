"""Bring what an earlier release stored to the newest format, as it is read. Nothing on disk is changed.

A format lists its steps, and each step turns the content of one version into that of the next. To change a
format, append a step. A step describes the past, so it spells out its names and is never edited.
"""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import refuse_newer_format

Content = dict[str, Any]
Tags = Mapping[str, str]


@dataclass(frozen=True)
class Format:
    """A stored format whose first step leads from version 1 to 2."""

    steps: Sequence[Callable[[Content], Content]]

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def upgrade(self, stored: Content, source: object) -> Content:
        """Return the content in the newest version, without its key `format`.

        Raises:
            UserError: A later release wrote it. The message names `source`.
        """
        content = dict(stored)
        found = content.pop("format")
        refuse_newer_format(source, found, self.version)
        for step in self.steps[found - 1 :]:
            content = step(copy.deepcopy(content))
        return content

    def read(self, path: Path) -> Content:
        return self.upgrade(json.loads(path.read_bytes()), path)


def _unchanged(content: Content) -> Content:
    """The next version only allows more."""
    return content


# preprocessor.json


def _preprocessor_1_to_2(content: Content) -> Content:
    for column in _columns(content, "number", "date"):
        column.setdefault("strays", None)  # so no unreadable cell is refused
    for column in _columns(content, "class"):
        column.setdefault("typed", False)  # a server gave every label as text
    return content


def _preprocessor_2_to_3(content: Content) -> Content:
    for column in _columns(content, "image"):
        column.setdefault("ranges", None)  # float files were cut off at 255
    content["reading"] |= {"rules": 1, "guesses": {}}
    return {"weight": None, **content}


def _preprocessor_3_to_4(content: Content) -> Content:
    return {"preset": None, **content}


def _preprocessor_4_to_5(content: Content) -> Content:
    reading = content["reading"]
    if reading.pop("rules") == 1:
        reading["keeps_structs"] = True  # a whole struct may be one of its inputs
    reading["guesses"] = list(dict.fromkeys(reading["guesses"].values()))
    return content


def _columns(preprocessor: Content, *kinds: str) -> list[Content]:
    columns = [*preprocessor["columns"], preprocessor["target"]]
    return [column for column in columns if column and column["kind"] in kinds]


PREPROCESSOR = Format(
    [_preprocessor_1_to_2, _preprocessor_2_to_3, _preprocessor_3_to_4, _preprocessor_4_to_5]
)


# numerics.json


def _numerics_1_to_2(content: Content) -> Content:
    return {"kernels": "unrecorded", **content}


def _numerics_2_to_3(content: Content) -> Content:
    return {"revision": 1, "skips_rows": False, **content}


def _numerics_3_to_4(content: Content) -> Content:
    # A GPU's determinism was not recorded, and its rounding has changed since.
    is_on_cpu = re.match(r"(?i)(x86_64|amd64|arm64|aarch64|ppc64le|s390x)\b", content["hardware"])
    return {"deterministic": bool(is_on_cpu), **content}


def _numerics_4_to_5(content: Content) -> Content:
    content["ordered_sums"] = content.pop("revision") == 2
    return content


NUMERICS = Format([_numerics_1_to_2, _numerics_2_to_3, _numerics_3_to_4, _numerics_4_to_5])


# A checkpoint's header. Version 2 allowed arrays in the progress, and version 3 a file of frozen weights.


def _checkpoint_3_to_4(header: Content) -> Content:
    states = header["progress"].get("callback_states", {})
    generators = states.get("hook_generators", {})
    if "numpy" in generators:
        name, words, position, has_gauss, gauss = generators["numpy"]
        generators["numpy"] = {
            "bit_generator": name,
            "state": {"key": words, "pos": position},
            "has_gauss": has_gauss,
            "gauss": gauss,
        }
    if header["progress"].get("hook_states") and "hook_objects" not in states:
        states["hooks_restarted_at"] = header["step"]
    if fit := states.get("fit"):
        _complete_fit_state(fit)
    return {"frozen": None, **header}


def _complete_fit_state(fit: Content) -> None:
    fit["callbacks"].setdefault("path_parts", {})
    fit["script"].setdefault("lost_at", None)
    fit["random"].setdefault("children", {})
    for stream in filter(None, [fit["stream"], fit["validation"]]):
        stream.setdefault("earlier_digests", [None] * (len(stream["lengths"]) - 1))
        stream.setdefault("first_source", None)
        for generators in stream["random"].values():
            generators.setdefault("children", {})


CHECKPOINT = Format([_unchanged, _unchanged, _checkpoint_3_to_4])


# A script's fit.json


def _fit_1_to_2(content: Content) -> Content:
    return dict.fromkeys(["attributes", "rates", "initial_epoch", "settings"]) | content


def _fit_2_to_3(content: Content) -> Content:
    # Version 1 has no attributes, and was taken before the first batch's hook had run.
    return {"follows_batch_hook": content["attributes"] is not None, **content}


FIT_RECORD = Format([_fit_1_to_2, _fit_2_to_3])


# A sweep's trial record


def _trial_1_to_2(content: Content) -> Content:
    return {"paused_at": 0, "source": None, "since": 0, **content}


TRIAL_RECORD = Format([_trial_1_to_2])


# A run, whose version is among its MLflow tags. Version 2 logged its model apart from its artifacts.
# Before version 3, a run of 0.1.0 and those that went on from it kept that release's way of training.

RUN_VERSION = 3

_CLASSIFICATION = "orchestrator.tasks.classification.Classification"
_REGRESSION = "orchestrator.tasks.regression.Regression"
_MODEL_METHODS = (
    "train_step compute_loss test_step compute_metrics compile predict_step fit make_train_function"
)
_LOSS_OF_OWN_UNITS = re.compile(r"(?i)crossentropy|hinge|cosine|dice|tversky|kl_?d|^bce$")


def folds_of_run(params: Tags, run_tags: Tags) -> int:
    """Return how many folds a run without the tag `orchestrator.folds` is the parent of.

    Such a run has only its params to show it, where MLflow keeps a missing value as the text None.
    """
    folds = params.get("data.folds", "None")
    if folds == "None" or params.get("data.fold", "None") != "None" or "orchestrator.sweep" in run_tags:
        return 0
    return int(folds)


def _trained_as_first_release(run_tags: Tags) -> bool:
    is_earlier = int(run_tags.get("orchestrator.format", RUN_VERSION)) < 3
    return is_earlier and run_tags.get("orchestrator.conventions", "1") == "1"


def corrections(run_tags: Tags) -> list[str]:
    """Return why the run's steps would now be computed otherwise. Nothing, if they give the same bits."""
    if _trained_as_first_release(run_tags):
        return ["it began under rules of version 0.1.0 that have since been corrected"]
    return []


def run_config(config: Content, run_tags: Tags) -> Content:
    """Return a run's config with the task keys that say what its weights take and give."""
    if not _trained_as_first_release(run_tags):
        return config
    changes = _first_release_task(config)
    loss = config["task"].get("loss") or ""
    if isinstance(loss, dict):
        loss = loss["_target_"]
    is_from_keras = "." not in loss or loss.startswith("keras.")
    if is_from_keras and _LOSS_OF_OWN_UNITS.search(loss):
        changes.pop("standardize", None)  # it was a fault to standardise the target of such a loss
    return config | {"task": config["task"] | changes}


def task_changes_of_run(config: Content, run_tags: Tags) -> Content:
    """Return what the config's task needs, in order to predict as the run's stored graph does."""
    if _trained_as_first_release(run_tags):
        return _first_release_predictions(config)
    return {}


def _first_release_task(config: Content) -> Content:
    """Return the task keys of 0.1.0, which scaled all inputs and number targets, and ignored own methods."""
    task = config["task"]
    target = task["_target_"]
    is_own = not target.startswith("orchestrator.")
    keys: Content = {"ignore_methods": _MODEL_METHODS.split()}
    if is_own or target in (_CLASSIFICATION, _REGRESSION):
        keys |= {"scale_images": True, "scale_numbers": True}
    if (is_own or target == _REGRESSION) and config["data"]["target_kind"] == "number":
        keys["standardize"] = True
    return {key: value for key, value in keys.items() if task.get(key) is None}


def _first_release_predictions(config: Content) -> Content:
    """Return the task keys that predict as 0.1.0 did, which is as the default loss does today."""
    changes = _first_release_task(config)
    target = config["task"]["_target_"]
    if target == _CLASSIFICATION or (target == _REGRESSION and "standardize" in changes):
        changes |= {"loss": None, "metrics": None}
    return changes


# A model folder's model.json, with the folder's `config` and the `reading` of its stored preprocessor.
# Version 2 allowed a converted model.


def _model_2_to_3(content: Content) -> Content:
    # Only exports recorded the conventions. A run that kept the first also kept the first rules of reading.
    conventions = content.pop("conventions", None) or content["reading"].get("rules", 1)
    content["task_changes"] = {}
    if conventions == 1:
        content["task_changes"] = _first_release_predictions(content["config"])
    return content


def _model_3_to_4(content: Content) -> Content:
    return {"folds": 0, **content}


MODEL = Format([_unchanged, _model_2_to_3, _model_3_to_4])
