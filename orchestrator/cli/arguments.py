"""Argument parsing and JSON output that the commands share."""

import argparse
import json
import math
from typing import Any, NoReturn

from orchestrator.errors import UserError
from orchestrator.store.tracking import trust

_STORE_KEY = "tracking.uri="
_STORE_HELP = f"{_STORE_KEY}URI names the MLflow store; default: MLFLOW_TRACKING_URI, or mlflow.db here."


class Parser(argparse.ArgumentParser):
    """A command's parser. With a store, `tracking.uri=...` may stand anywhere and becomes `tracking_uri`."""

    def __init__(self, command: str, description: str, has_store: bool = True) -> None:
        super().__init__(f"orchestrator {command}", description=description, allow_abbrev=False)
        if has_store:
            self.epilog = _STORE_HELP
        self._has_store = has_store
        add_trust_option(self)

    def add_run(self) -> None:
        self.add_argument("run", metavar="RUN", help="a run's id or a prefix of it, its name, last or best")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON value")

    def add_checkpoint(self, default: str = "best") -> None:
        meaning = f"the checkpoint to use; default: {default}"
        self.add_argument("--checkpoint", default=default, metavar="best|last|STEP", help=meaning)

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="key=value", help="settings, as for training")
        self.add_argument(
            "--config-dir", "-cd", metavar="DIR", help="a folder of configs that win over all others"
        )

    def read(self, arguments: list[str]) -> argparse.Namespace:
        stores = [text for text in arguments if self._has_store and text.startswith(_STORE_KEY)]
        options = self.parse_intermixed_args([text for text in arguments if text not in stores])
        trust.consent.trusts_code = options.trust_code
        options.tracking_uri = None
        if stores and stores[-1] != f"{_STORE_KEY}null":  # as in a config
            options.tracking_uri = stores[-1].removeprefix(_STORE_KEY)
        return options

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    meaning = "run the code that a run on a shared server has stored, without asking"
    parser.add_argument(trust.OPTION, action="store_true", help=meaning)


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), ensure_ascii=False, indent=2, default=str))


def _finite(value: Any) -> Any:
    """Put None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
