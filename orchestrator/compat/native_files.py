"""Report the files that common libraries open in native code, unseen by Python's audit hooks."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from orchestrator.compat.patches import Patches

# An audit event whose arguments are a path, None, and flags, like those of Python's own `open`.
NATIVE_OPEN = "orchestrator.native_open"


class _Opener(NamedTuple):
    """A function that opens the file which one of its arguments names."""

    function: str  # within its module
    parameter: str
    position: int
    flags: int = os.O_RDONLY
    suffix: str = ""


_OPENERS = {
    "pyarrow.parquet": [
        _Opener("read_table", "source", 0),
        _Opener("ParquetFile.__init__", "source", 1),
        _Opener("ParquetWriter.__init__", "where", 1, os.O_WRONLY),
    ],
    "pyarrow.csv": [
        _Opener("read_csv", "input_file", 0),
        _Opener("write_csv", "output_file", 1, os.O_WRONLY),
    ],
    "pyarrow.feather": [
        _Opener("read_table", "source", 0),
        _Opener("write_feather", "dest", 1, os.O_WRONLY),
    ],
    "tensorflow": [
        _Opener("io.read_file", "filename", 0),
        _Opener("io.write_file", "filename", 0, os.O_WRONLY),
        _Opener("train.Checkpoint.read", "save_path", 1, suffix=".index"),
        _Opener("train.Checkpoint._write", "file_prefix", 1, os.O_WRONLY, ".index"),
    ],
}


def report_native_opens(patches: Patches) -> None:
    """Raise `NATIVE_OPEN` before each such file is opened. No library is imported for it."""
    before_h5py_opens(patches, _report_h5py)
    for module, openers in _OPENERS.items():
        for opener in openers:
            patches.intercept_on_import(module, opener.function, functools.partial(_report_call, opener))
            if "." not in opener.function:
                patches.on_import(module, functools.partial(_make_picklable, opener.function))


def before_h5py_opens(patches: Patches, notice: Callable[[Any, str], None]) -> None:
    """Call `notice` with the path and the mode of each HDF5 file that is about to be opened."""

    def open_file(
        original: Callable, file: Any, name: Any, mode: str = "r", *more: Any, **named: Any
    ) -> None:
        if isinstance(name, str | os.PathLike):
            notice(name, mode)
        original(file, name, mode, *more, **named)

    patches.intercept_on_import("h5py", "File.__init__", open_file)


def _report_h5py(path: Any, mode: str) -> None:
    flags = os.O_WRONLY
    if mode == "r":
        flags = os.O_RDONLY
    sys.audit(NATIVE_OPEN, os.fsdecode(path), None, flags)


def _report_call(opener: _Opener, original: Callable, /, *arguments: Any, **named: Any) -> Any:
    path = named.get(opener.parameter)
    if len(arguments) > opener.position:
        path = arguments[opener.position]
    if isinstance(path, str | os.PathLike):
        sys.audit(NATIVE_OPEN, os.fsdecode(path) + opener.suffix, None, opener.flags)
    return original(*arguments, **named)


def _make_picklable(function: str, module: Any) -> None:
    """Name the module that has the replacement, since the one that defined the function has the original."""
    getattr(module, function).__module__ = module.__name__
