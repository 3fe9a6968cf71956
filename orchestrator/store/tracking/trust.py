"""Code that a shared server has stored runs only once the user has agreed to it."""

import contextlib
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from orchestrator.config.trust import code_in_config
from orchestrator.errors import UserError
from orchestrator.store.tracking.artifacts import fetch, fetch_required
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import is_interactive, listed, note

OPTION = "--trust-code"
_DOWNLOADED = "downloaded"  # an empty file in a run's folder


@dataclass
class Consent:
    trusts_code: bool = False
    trusted_runs: set[str] = field(default_factory=set)


consent = Consent()


def mark_as_downloaded(folder: RunFolder) -> None:
    """Call before a server's files are put into a run's folder, where they would pass for the user's own."""
    (folder.path / _DOWNLOADED).touch()


def is_from_server(store: Store, run: RunInfo, *paths: Path) -> bool:
    """Return whether any of these fetched files came from a server, and was not written in this folder."""
    if not store.is_remote:
        return False
    folder = RunFolder(store, run.id)
    if (folder.path / _DOWNLOADED).exists():
        return True
    return not all(path.is_relative_to(folder.files) for path in paths)


def require_trust_to_train(store: Store, run: RunInfo, uses_stored_code: bool) -> None:
    """Call before a stored config is checked or trained.

    Raises:
        UserError: That would run code from a server, and the user has not agreed.
    """
    if not store.is_remote:
        return
    reasons = []
    with contextlib.suppress(FileNotFoundError):
        code = fetch(store, run, "code")
        if uses_stored_code and is_from_server(store, run, code):
            reasons.append(f"its stored code, which is now in {code}")
    config = fetch_required(store, run, "config.yaml")
    if not reasons and is_from_server(store, run, config):
        reasons = code_in_config(yaml.safe_load(config.read_bytes()), uses_own_modules=True)
    if reasons:
        ask(store, run, listed(reasons, 5))


def require_trust_to_sweep(store: Store, sweep: RunInfo, record: Path) -> None:
    """Call before a sweep's record is read. Its overrides and config files may name any code."""
    if is_from_server(store, sweep, record):
        ask(store, sweep, f"its stored configs and code, which are now in {record}")


def ask(store: Store, run: RunInfo, what: str) -> None:
    """Return once the user has agreed to run `what`, by the option or at a prompt.

    Raises:
        UserError: The user has declined, or there is no terminal to ask at.
    """
    if consent.trusts_code or run.id in consent.trusted_runs:
        return
    claim = f"{run.name} comes from {store.shown_uri}, and this would run {what}."
    # The server chose some of these words, and must not redraw the terminal with them.
    claim = "".join(sign if sign.isprintable() else " " for sign in claim)
    if sys.stdin is not None and sys.stdin.isatty() and is_interactive():
        note(f"{claim}\nIt can do all that you can do on this machine. Run it? [y/N]")
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            consent.trusted_runs.add(run.id)
            return
    raise UserError(
        f"{claim}\nIf you trust all who can write to that server, pass {OPTION}, "
        "or trust_code=True in Python."
    )
