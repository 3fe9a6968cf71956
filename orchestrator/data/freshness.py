"""Whether a store still holds what the user's source and step would give."""

from pathlib import Path

from orchestrator.config.data import DataSettings
from orchestrator.config.user_code import forget_modules, user_root
from orchestrator.data.side_files import OwnCode
from orchestrator.data.source_call import SourceCall
from orchestrator.data.sources import Source, user_function
from orchestrator.errors import UserError
from orchestrator.terminal import listed, note, warn

_DECLARE = "Name the files that it reads with data.reads=[FILE,FOLDER], or none with data.reads=[]."


def what_is_stale(store: Path, source: Source) -> str | None:
    """In words, or None. A source whose reading cannot be watched is called to compare."""
    own = OwnCode.load(store)
    if own is None:
        return None
    if changed := own.changed(store.parent):
        forget_modules(changed)  # they may hold what they read before
        return f"the files that {changed[0]} reads"
    function = user_function(source.settings)
    # A copy of the code, as a sweep's trials run, does not find the files that lie beside the original.
    is_original = user_root() == Path.cwd()
    if not (is_original and function and own.files[function].unseen and source.settings.reads is None):
        return None
    rows = SourceCall(function, source.local_path).digest()
    if rows == own.rows:
        return None
    if not own.random and rows == SourceCall(function, source.local_path).digest():
        return f"the rows that {function} gives"
    warn(
        f"{function} gives other rows at each call, so a change in its data may go unnoticed, and the stored "
        f"rows are used. Seed what it draws. {_DECLARE}"
    )
    return None


def refuse_random(settings: DataSettings) -> None:
    raise UserError(
        f"data.source={settings.source} gives other rows on each pass, as a random map does. Its rows are "
        "stored once, so every epoch would see the same draw.\n"
        "Move the random part to data.batch_transform or into the model, or pass data.freeze_random=true to "
        "train on one draw."
    )


def describe_reuse(own: OwnCode, settings: DataSettings) -> None:
    """Say what a store that was used again has been checked against."""
    for function, files in own.files.items():
        watched = listed([*filter(None, [settings.path]), *(settings.reads or ()), *files.names], 5)
        checked = f"its code or {watched}" if watched else "its code"
        is_source = function == user_function(settings)
        if not files.unseen or settings.reads is not None:
            if is_source or files.names:
                note(f"Using the stored rows of {function}. It runs again when {checked} changes.")
        elif is_source:
            why = f"{function} uses {files.unseen[0]}, whose reading cannot be watched"
            note(f"{why}, so each command calls it to check the stored rows. {_DECLARE}")
        else:
            warn(
                f"Using the stored rows of {function}. It runs again when {checked} changes, but it uses "
                f"{files.unseen[0]}, which may read other files unseen. {_DECLARE}"
            )
