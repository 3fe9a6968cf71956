"""Recognise the runs of earlier releases, whose hashes left out other secrets than today's do.

The hashes differ only for a config or code that holds a secret.
"""

import ast
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from orchestrator.config.identity import essential_values, forked_hash, modules_of, settings_hash
from orchestrator.config.schema import Config
from orchestrator.config.user_code import code_hash, parsed
from orchestrator.redaction import without_secrets
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.store import RunInfo, Store


def runs_with_settings(store: Store, config: Config, fork_origin: str | None = None) -> list[RunInfo]:
    """Return the runs that have this config's settings, each with the hashes that it would have today."""
    hashes = [
        settings_hash(config, essential_values(config)),
        settings_hash(config, essential_values(config, without_secrets)),
    ]
    if fork_origin:
        hashes = [forked_hash(each, fork_origin) for each in hashes]
    return runs_with_hash(store, tags.SETTINGS_HASH, hashes, modules_of(config))


def runs_with_hash(store: Store, tag: str, hashes: list[str], modules: Mapping[str, Path]) -> list[RunInfo]:
    """Return the runs that have one of the hashes under `tag`, as if they had the first, which is today's."""
    found = [run for each in dict.fromkeys(hashes) for run in runs_tagged(store, {tag: each})]
    runs = [replace(run, tags={**run.tags, tag: hashes[0]}) for run in found]
    return with_current_code_hash(runs, modules)


def with_current_code_hash(runs: list[RunInfo], modules: Mapping[str, Path]) -> list[RunInfo]:
    """Give today's hash of these modules to those of the runs that have recorded the earlier one."""
    earlier = earlier_code_hash(modules)
    current = {tags.CODE_HASH: code_hash(modules)}
    return [
        replace(run, tags={**run.tags, **current}) if run.tags.get(tags.CODE_HASH) == earlier else run
        for run in runs
    ]


def earlier_code_hash(modules: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for relative, file in sorted(modules.items()):
        digest.update(f"{relative}\0{ast.unparse(parsed(file))}\0".encode())
    return digest.hexdigest()
