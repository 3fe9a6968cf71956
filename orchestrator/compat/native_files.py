"""Report the files that h5py and TensorFlow's checkpoints open in native code, unseen by audit hooks."""

import functools
import os
import sys
from typing import Any

import wrapt

# An audit event whose arguments are a path, None, and flags, like those of Python's own `open`.
NATIVE_OPEN = "orchestrator.native_open"


@functools.cache
def report_native_opens() -> None:
    """Raise `NATIVE_OPEN` for the rest of this process. No library is imported for it."""
    wrapt.register_post_import_hook(_report_h5py, "h5py")
    wrapt.register_post_import_hook(_report_checkpoints, "tensorflow")


def _report(path: Any, writes: bool, suffix: str = "") -> None:
    if isinstance(path, str | os.PathLike):
        sys.audit(NATIVE_OPEN, os.fsdecode(path) + suffix, None, os.O_WRONLY if writes else os.O_RDONLY)


def _report_h5py(h5py: Any) -> None:
    plain_open = h5py.File.__init__

    @functools.wraps(plain_open)
    def open_file(self: Any, name: Any, mode: str = "r", *arguments: Any, **named: Any) -> None:
        _report(name, writes=mode != "r")
        plain_open(self, name, mode, *arguments, **named)

    h5py.File.__init__ = open_file


def _report_checkpoints(tf: Any) -> None:
    plain_write = tf.train.Checkpoint._write
    plain_read = tf.train.Checkpoint.read

    @functools.wraps(plain_write)
    def write(self: Any, file_prefix: Any, *arguments: Any, **named: Any) -> Any:
        _report(file_prefix, writes=True, suffix=".index")
        return plain_write(self, file_prefix, *arguments, **named)

    @functools.wraps(plain_read)
    def read(self: Any, save_path: Any, *arguments: Any, **named: Any) -> Any:
        _report(save_path, writes=False, suffix=".index")
        return plain_read(self, save_path, *arguments, **named)

    tf.train.Checkpoint._write = write
    tf.train.Checkpoint.read = read
