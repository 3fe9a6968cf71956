"""From settings to a dataset: found in the cache, or built once however many processes ask."""

import hashlib
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.data import DataSettings
from orchestrator.config.user_code import code_hash, import_object, user_modules
from orchestrator.data.build import indexed
from orchestrator.data.build.job import Workers
from orchestrator.data.build.labels import require_two_classes
from orchestrator.data.build.linked_images import images_changed, refuse_if_all_are_gone
from orchestrator.data.build.passes import BuildRequest, build
from orchestrator.data.cache import cache
from orchestrator.data.cache.cache import explaining_failures, holding
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset, open_store
from orchestrator.data.presets.preset import Preset
from orchestrator.data.presets.tokenizer import release_tokenizer
from orchestrator.data.read.sources.fingerprint import digest_of
from orchestrator.data.read.sources.function import function_pieces, function_tables
from orchestrator.data.read.sources.function_call import SourceCall, describe_reuse, what_is_stale
from orchestrator.data.read.sources.side_files import OwnCode, declared_digest
from orchestrator.data.read.sources.source import Source, find_source
from orchestrator.errors import UserError
from orchestrator.runtime.devices.import_hook import quiet_imports
from orchestrator.terminal import note, warn


def prepare(
    settings: DataSettings,
    *,
    ray_address: str | None = None,
    preprocessor: Preprocessor | None = None,
    preset: Preset | None = None,
    workers: int | None = None,
    describe: bool = True,
) -> Dataset:
    """Return the prepared data, from the cache or newly built.

    A given preprocessor, of an earlier run, is used in place of a new one for every column that it fits.
    The columns are made for the pretrained encoder `preset`, or else for that of the given preprocessor.
    `workers=1` stays in this process, and more always start Ray. The bytes of the store are the same.
    """
    cache_dir = cache.cache_folder(settings.cache_dir)
    with explaining_failures(cache_dir):
        started = time.monotonic()
        source = find_source(settings, cache_dir)
        if preprocessor and not preset:
            preset = preprocessor.preset
        # A resumed run brings its vocabulary, and the file that it came from may be gone.
        tokenizer = settings.tokenizer_file()
        is_gone = tokenizer and not tokenizer.exists()
        order = _order(source, preprocessor if is_gone else None, preset, cache_dir, started)
        dataset = _stored(order)
        if preprocessor and not (dataset and dataset.preprocessor == preprocessor):
            order = _order(source, preprocessor, preset, cache_dir, started)
            dataset = _stored(order)
        stale = what_is_stale(order.folder, source) if dataset else None
        if dataset is None or stale:
            old = OwnCode.load(order.folder)
            waiting = "Waiting for another process that prepares this data."
            with (
                holding(cache.build_lock(order.folder), waiting),
                Workers(workers, ray_address, list(filter(None, [settings.transform]))) as pool,
            ):
                # Another process may have built the store meanwhile.
                if stale and OwnCode.load(order.folder) == old:
                    dataset = _build(order, pool, stale)
                else:
                    dataset = _stored(order) or _build(order, pool, stale)
    release_tokenizer()
    own = OwnCode.load(order.folder)
    if own and own.random and not settings.freeze_random:
        raise UserError(
            f"data.source={settings.source_function} gives other rows on each pass, as a random map does. "
            "Its rows are stored once, so every epoch would see the same draw.\n"
            "Move the random part to data.batch_transform or into the model, or pass data.freeze_random=true "
            "to train on one draw."
        )
    if describe:
        if dataset.cached:
            note("\n".join(dataset.outline()))
            if own:
                describe_reuse(own, settings)
        else:
            note("\n".join([dataset.headline(), *dataset.description()]))
        for warning in dataset.warnings():
            warn(warning)
    return dataset


def _order(
    source: Source, given: Preprocessor | None, preset: Preset | None, cache_dir: Path, started: float
) -> BuildRequest:
    settings = source.settings
    functions = filter(None, [settings.source_function, settings.transform])
    tokenizer = settings.tokenizer_file()
    tokenizer_hash = None
    if tokenizer and not (given and given.tokenizer):
        if not tokenizer.is_file():
            raise UserError(
                f"There is no file data.tokenizer={tokenizer}.\nName a SentencePiece .model file."
            )
        tokenizer_hash = hashlib.sha256(tokenizer.read_bytes()).hexdigest()
    recipe = {
        "data": source.fingerprint,
        "names": source.names_digest,
        "settings": cache.settings_that_count(settings),
        "tokenizer": tokenizer_hash,
        "preset": preset and [preset.name, preset.revision, preset.digest, preset.joins_texts],
        "user_code": list(map(_user_code_hash, functions)),
        "reads": declared_digest(settings.reads, cache_dir),
        "code": cache.own_code_hash(),
        "given": given and given.digest,
    }
    folder = cache_dir / digest_of(recipe)[: cache.KEY_LENGTH]
    return BuildRequest(source, given, recipe | {"label": source.label}, folder, started, preset)


def _stored(order: BuildRequest) -> Dataset | None:
    dataset = open_store(order.folder, cached=True)
    if dataset and not images_changed(order.folder):
        return dataset
    return None


def _user_code_hash(name: str) -> str:
    if modules := user_modules([name]):
        return code_hash(modules)
    if name.startswith("__main__."):
        # A notebook's function reads variables that no file shows, so its rows are never taken for the same.
        return uuid.uuid4().hex
    with quiet_imports():
        import_object(name)
    file = getattr(sys.modules.get(name.rpartition(".")[0]), "__file__", None)
    if file:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return ""


def _build(order: BuildRequest, pool: Workers, stale: str | None) -> Dataset:
    settings = order.source.settings
    cache_dir = order.folder.parent
    call = None
    if function := settings.source_function:
        call = SourceCall(function, order.source)
        if call.is_read_as_needed:
            with quiet_imports():
                return _read_as_needed(order, function, call.splits)
    if stale:
        note(f"Preparing the data again. What changed: {stale}.")
    elif images_changed(order.folder):
        refuse_if_all_are_gone(order.folder)
        note("Preparing the data again. What changed: the images that it names.")
    elif (order.folder / cache.MANIFEST).exists():
        note("Preparing the data again: its store is damaged.")
    elif changes := cache.what_changed(order.recipe, cache_dir):
        note(f"Preparing the data again. What changed: {changes}.")
    files = order.source.all_files
    pool.start_if_asked(cache_dir, [file.path for file in files[:1] + files[-1:]])
    try:
        build(order, pool, call.parts() if call else None, call)
    except UserError:
        # The data or the settings must change, and with them the key: these pieces would serve nobody.
        cache.discard(order.folder)
        raise
    dataset = open_store(order.folder, cached=False)
    assert dataset is not None
    return dataset


def _read_as_needed(order: BuildRequest, function: str, sources: dict[str, Any]) -> Dataset:
    """Return data without a store. Kinds, statistics and the fingerprint come from a sample of the rows."""
    settings = order.source.settings
    selections = indexed.select(sources, settings)
    source = replace(order.source, settings=replace(settings, validation_fraction=0, limit=None))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Workers(1, None, []) as pool:
        folder = Path(scratch, "sample")
        items = selections["train"].sample()
        rows = iter([("train", function_pieces(function_tables(items, function), function))])
        build(replace(order, source=source, folder=folder), pool, rows)
        sample = open_store(folder, cached=False)
    assert sample is not None
    preprocessor = indexed.with_all_classes(sample.preprocessor, sources["train"])
    require_two_classes(preprocessor.target, preprocessor.classes)
    lengths = {split: len(rows) for split, rows in sources.items()}
    fingerprint = digest_of([sample.content_fingerprint, lengths])
    validation = selections["validation"].index.data if "validation" in selections else b""
    remark = f"{function} is read as needed. Statistics come from {sample.report.rows_read:,} of its rows."
    sample.report.remarks.append(remark)
    if selections["train"].varies(items, function):
        sample.report.warnings.append(
            f"{function} gives another row when an index is read again. So this run cannot be repeated or "
            "continued, and its validation rows vary too. "
            "Draw random numbers in data.batch_transform instead."
        )
    return replace(
        sample,
        splits={
            split: indexed.IndexedRows(chosen, preprocessor, function) for split, chosen in selections.items()
        },
        preprocessor=preprocessor,
        fingerprint=fingerprint,
        content_fingerprint=fingerprint,
        partial_fingerprints={},
        validation_fingerprint=digest_of([fingerprint, hashlib.sha256(validation).hexdigest()]),
    )
