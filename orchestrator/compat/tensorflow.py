"""TensorFlow's private names. `tests/compat/` fails if their meaning changes."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.distribute_utils import value_container
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.ops import script_ops
from tensorflow.python.util import _pywrap_util_port


def mirrored_variable_of(variable: Any) -> Any:
    """The mirrored variable that a replica's copy belongs to. Any other variable comes back as it is."""
    return value_container(variable)


def call_with_captures(function: Any, arguments: Any, captures: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function on other variables than those that it was traced with."""
    return function._call_flat(tf.nest.flatten(arguments), captures)


def runtime_has_started() -> bool:
    """Whether the devices and the thread counts are fixed."""
    return bool(context.context()._initialized)


def uses_onednn() -> bool:
    """Whether the CPU kernels are oneDNN's."""
    return bool(_pywrap_util_port.IsMklEnabled())


@contextlib.contextmanager
def deterministic_ops() -> Iterator[None]:
    """Op determinism within a block. TensorFlow's public switch only turns it on."""
    was_on = config.is_op_determinism_enabled()
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        if not was_on:
            config.disable_op_determinism()


def register_function(function_def: Any) -> None:
    """Make a function of a GraphDef's library known to the runtime, unless its name already is."""
    if not context.context().has_function(function_def.signature.name):
        context.context().add_function_def(function_def)


def python_callback(node: Any) -> Any:
    """The Python function that a `tf.py_function` node calls. None if TensorFlow keeps it elsewhere."""
    registered = getattr(getattr(script_ops, "_py_funcs", None), "_funcs", {})
    function = registered.get(node.attr["token"].s.decode())
    return getattr(function, "_func", function)


def autograph_origins(file: str, line: int) -> Iterator[tuple[str, int]]:
    """The files and lines that AutoGraph made a generated line from. Empty if it keeps them elsewhere."""
    with contextlib.suppress(AttributeError, KeyError):
        rewritten = sys.modules["tensorflow.python.autograph.impl.api"]._TRANSPILER._cache._cache
        for variants in list(rewritten.values()):
            for variant in variants.values():
                if origin := variant.source_map.get((file, line)):
                    yield origin.loc.filename, origin.loc.lineno
