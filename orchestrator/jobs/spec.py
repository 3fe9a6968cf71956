"""All that a job needs to start, as a value that another process or a file can hold."""

import contextlib
import dataclasses
import enum
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from orchestrator.config.schema import Config, as_dict, from_dict
from orchestrator.config.user_code import code_root
from orchestrator.engine.cadence import Segment
from orchestrator.errors import UserError, refuse_newer_format
from orchestrator.redaction import override_without_secrets, redact
from orchestrator.runs.stored_config import stored_values
from orchestrator.store.tracking import tags

FORMAT = 1

Schedule = Sequence[Segment]


class JobOrigin(enum.StrEnum):
    NEW = "new"  # or the unfinished run of the same command
    RESUME = "resume"  # the source itself goes on
    FORK = "fork"  # a new run, from a checkpoint of the source
    RERUN = "rerun"  # a new run that repeats the source
    INHERIT = "inherit"  # a new run that takes over the source's curves and checkpoints


@dataclass(frozen=True)
class JobSpec:
    """What to train, and where it starts from.

    Attributes:
        config: The resolved config.
        parent: The id of the sweep or the folds that the run belongs to.
        schedule: The segments that it trains in. `trainer.history` divides them further.
        number: Its place in that group.
        name: Its name in that group.
        source: The id of the run that `origin` refers to.
        source_step: The source's checkpoint, for a fork and an heir.
        source_folder: An heir's copy of that checkpoint.
        overrides: The words that gave the config, for the record.
        code: A stored copy of the user's modules, to use in place of the working folder's.
        store_uri: The source's store, where the config may name another.
    """

    config: Config
    origin: JobOrigin = JobOrigin.NEW
    parent: str | None = None
    schedule: Schedule = (Segment(),)
    number: int = 0
    name: str | None = None
    source: str | None = None
    source_step: int = 0
    source_folder: Path | None = None
    overrides: Sequence[str] = ()
    code: Path | None = None
    store_uri: str | None = None

    @property
    def tracking_uri(self) -> str | None:
        return self.store_uri or self.config.tracking.uri

    @property
    def trial_tags(self) -> dict[str, str]:
        """The tags by which a group finds this run again."""
        assert self.parent
        return {tags.PARENT: self.parent, tags.TRIAL: str(self.number)}

    @property
    def fork_point(self) -> str | None:
        """The checkpoint that a fork starts from, which is part of its identity."""
        if self.origin is JobOrigin.FORK:
            return f"{self.source} {self.source_step}"
        return None

    def to_json(self) -> tuple[str, dict[str, Any]]:
        """Return a text without secrets, and the fields that it therefore lacks in part."""
        whole = {"config": as_dict(self.config), "overrides": [*self.overrides], "store_uri": self.store_uri}
        with using_code(self.code):
            shown: dict[str, Any] = {"config": stored_values(self.config)}
        shown["overrides"] = [override_without_secrets(text) for text in self.overrides]
        shown["store_uri"] = redact(self.store_uri)
        withheld = {name: value for name, value in whole.items() if value != shown[name]}
        # JSON would turn a key such as a class's number into text.
        shown["config"] = yaml.safe_dump(shown["config"], allow_unicode=True, sort_keys=False)
        content = {"format": FORMAT, **dataclasses.asdict(self), **shown, "withheld": list(withheld)}
        return json.dumps(content, default=str), withheld

    @classmethod
    def from_json(cls, text: str, withheld: Mapping[str, Any]) -> Self:
        """Read what `to_json` has returned.

        Raises:
            UserError: The text is of a newer format, or a field that held a secret is not given again.
        """
        content = json.loads(text)
        refuse_newer_format("The job", content.pop("format"), FORMAT)
        for name in content.pop("withheld"):
            if name not in withheld:
                raise UserError(f"The job's {name} held a credential, which was not stored.\nStart it again.")
        content["config"] = yaml.safe_load(content["config"])
        content |= withheld
        content["config"] = from_dict(content["config"])
        content["origin"] = JobOrigin(content["origin"])
        content["schedule"] = tuple(Segment(**each) for each in content["schedule"])
        content["overrides"] = tuple(content["overrides"])
        for name in ("source_folder", "code"):
            if content[name]:
                content[name] = Path(content[name])
        return cls(**content)


def as_words(overrides: Sequence[str] | str) -> list[str]:
    if isinstance(overrides, str):
        return shlex.split(overrides)
    return list(overrides)


def using_code(folder: Path | None) -> contextlib.AbstractContextManager[None]:
    """Take the user's modules from the folder, if there is one."""
    return code_root(folder) if folder else contextlib.nullcontext()
