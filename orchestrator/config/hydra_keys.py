"""Hydra's own keys. Hydra only composes the config here, so most of them have nothing to act on."""

import functools
from collections.abc import Iterable

from orchestrator.errors import UserError
from orchestrator.terminal import warn

_USED = ("hydra.sweeper.params", "hydra.searchpath", "hydra.help", "hydra.hydra_help")
_FILES = "A run's files go to the MLflow store, and tracking.uri=FOLDER moves that."
_LOGGING = "Progress goes to standard error, and the record to MLflow."
_PLACING = "-m places trials on Ray by itself. See search, search.parallel and ray.address."
# The run is the same without these.
_HARMLESS = {
    "hydra.run": _FILES,
    "hydra.sweep": _FILES,
    "hydra.output_subdir": _FILES,
    "hydra.job.name": "Name the experiment with name=..., and the run with run_name=...",
    "hydra.job.chdir": "A run stays in the working folder.",
    "hydra.job.config": _FILES,
    "hydra.job_logging": _LOGGING,
    "hydra.hydra_logging": _LOGGING,
    "hydra.verbose": _LOGGING,
    "hydra.launcher": _PLACING,
}
_FIXES = {
    "hydra.mode": "Add -m for a sweep, and leave it out for one run.",
    "hydra.job.env_set": "Set the variables in the shell.",
    "hydra.callbacks": "Use hooks=[...], which are called at each evaluation.",
    "hydra.sweeper": "Choose the search with search=random, tpe or asha, and its size with search.trials.",
}


def check_hydra_keys(keys: Iterable[str]) -> None:
    """Warn of each of these keys that Hydra would use and we do not, or refuse it if the run would differ."""
    for key in sorted(key.replace("/", ".") for key in keys if key.startswith(("hydra.", "hydra/"))):
        parents = [".".join(key.split(".")[:length]) for length in (3, 2)]
        if any(parent in _USED for parent in parents):
            continue
        if harmless := next((parent for parent in parents if parent in _HARMLESS), None):
            _warn_once(f"{key} has no effect here. {_HARMLESS[harmless]}")
        else:
            fix = next((_FIXES[parent] for parent in parents if parent in _FIXES), "Leave it out.")
            raise UserError(f"{key} is not supported.\n{fix}")


_warn_once = functools.cache(warn)  # a sweep composes many configs
