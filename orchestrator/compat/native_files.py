"""Report the files that common libraries open in native code, unseen by Python's audit hooks."""

import functools
import os
import sys
from typing import Any, NamedTuple

import wrapt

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


@functools.cache
def report_native_opens() -> None:
    """Raise `NATIVE_OPEN` for the rest of this process. No library is imported for it."""
    wrapt.register_post_import_hook(_report_h5py, "h5py")
    for module, openers in _OPENERS.items():
        for opener in openers:
            wrapt.register_post_import_hook(functools.partial(_report_calls, opener), module)


def _report(path: Any, flags: int, suffix: str = "") -> None:
    if isinstance(path, str | os.PathLike):
        sys.audit(NATIVE_OPEN, os.fsdecode(path) + suffix, None, flags)


def _report_calls(opener: _Opener, module: Any) -> None:
    *owners, name = opener.function.split(".")
    owner = functools.reduce(getattr, owners, module)
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def report_and_call(*arguments: Any, **named: Any) -> Any:
        is_positional = len(arguments) > opener.position
        path = arguments[opener.position] if is_positional else named.get(opener.parameter)
        _report(path, opener.flags, opener.suffix)
        return plain(*arguments, **named)

    # Pickle finds a function by these names, and AutoGraph leaves alone what is named as TensorFlow's.
    if not owners:
        report_and_call.__module__ = module.__name__
    setattr(owner, name, report_and_call)


def _report_h5py(h5py: Any) -> None:
    plain_open = h5py.File.__init__

    @functools.wraps(plain_open)
    def open_file(self: Any, name: Any, mode: str = "r", *arguments: Any, **named: Any) -> None:
        _report(name, os.O_RDONLY if mode == "r" else os.O_WRONLY)
        plain_open(self, name, mode, *arguments, **named)

    h5py.File.__init__ = open_file
