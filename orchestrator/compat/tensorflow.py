"""TensorFlow's private names. `tests/compat/` fails if their meaning changes."""

import contextlib
import functools
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.patches import Patches, permanent

_PROBE_TIMEOUT_S = 2


def mirrored_variable_of(variable: Any) -> Any:
    """Return the mirrored variable that a replica's copy belongs to, and any other variable as it is."""
    if not features.MIRRORED_VARIABLES.is_usable():
        return variable
    from tensorflow.python.distribute.distribute_utils import value_container

    return value_container(variable)


def call_with_captures(function: Any, arguments: Any, captures: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function on other variables than those that it was traced with.

    Callers ask `features.SHARED_LOOPS` first.
    """
    return function._call_flat(tf.nest.flatten(arguments), captures)


def runtime_has_started() -> bool:
    """Return whether the devices and the thread counts are fixed."""
    if not features.RUNTIME_STATE.is_usable():
        return _are_threads_fixed()
    from tensorflow.python.eager import context

    return bool(context.context()._initialized)


def _are_threads_fixed() -> bool:
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads + 1)
    except RuntimeError:
        return True
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    return False


def uses_onednn() -> bool | None:
    """Return whether the CPU kernels are oneDNN's, or None if TensorFlow has chosen and does not tell."""
    if not features.KERNEL_LIBRARY.is_usable():
        return {"1": True, "0": False}.get(os.environ.get("TF_ENABLE_ONEDNN_OPTS", ""))
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


@contextlib.contextmanager
def deterministic_ops() -> Iterator[None]:
    """Turn op determinism on within a block. TensorFlow's public switch only turns it on."""
    if not features.DETERMINISM_SWITCH.is_usable():
        tf.config.experimental.enable_op_determinism()
        yield
        return
    from tensorflow.python.framework import config

    was_on = config.is_op_determinism_enabled()
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        if not was_on:
            config.disable_op_determinism()


def register_function(function_def: Any) -> None:
    """Make a function of a GraphDef's library known to the runtime, unless its name already is."""
    features.STORED_FUNCTIONS.require()
    from tensorflow.python.eager import context

    if not context.context().has_function(function_def.signature.name):
        context.context().add_function_def(function_def)


def python_callback(node: Any) -> Any:
    """Return the function that a `tf.py_function` node calls, or None if TensorFlow keeps it elsewhere."""
    if not features.PIPELINES.is_usable():
        return None
    from tensorflow.python.ops import script_ops

    function = script_ops._py_funcs._funcs.get(node.attr["token"].s.decode())
    return getattr(function, "_func", function)


def autograph_origins(file: str, line: int) -> Iterator[tuple[str, int]]:
    """Yield the files and lines that AutoGraph made a generated line from, if they can be found."""
    if not features.AUTOGRAPH_LINES.is_usable():
        return
    from tensorflow.python.autograph.impl import api

    with contextlib.suppress(AttributeError):
        rewritten = api._TRANSPILER._cache._cache
        for variants in list(rewritten.values()):
            for variant in variants.values():
                if origin := variant.source_map.get((file, line)):
                    yield origin.loc.filename, origin.loc.lineno


def global_seed() -> int | None:
    """Return what `tf.random.set_seed` was last given, or None if that is nothing or unknown."""
    if not features.RANDOM_OPERATIONS.is_usable():
        return None
    from tensorflow.python.eager import context

    return context.global_seed()


def eager_seed_generator() -> random.Random | None:
    """Return what seeds each eager random operation, once there is a global seed."""
    if not features.GLOBAL_GENERATORS.is_usable():
        return None
    from tensorflow.python.eager import context

    if context.global_seed() is None:
        return None
    return getattr(context.context(), "_rng", None)


@contextlib.contextmanager
def random_ops_replaced(seeds_for: Callable, operations: Mapping[str, Callable]) -> Iterator[None]:
    """Replace the source of an operation's seeds, and these operations. Each gets the original first."""
    with Patches() as patches:
        if features.RANDOM_OPERATIONS.is_usable():
            from tensorflow.python.framework import random_seed
            from tensorflow.python.ops import gen_random_ops

            patches.intercept(random_seed, "get_seed", seeds_for)
            for name, operation in operations.items():
                patches.intercept(gen_random_ops, name, operation)
        yield


def dataset_stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Return the dataset, and all those that it is made from. Callers ask `features.PIPELINES` first."""
    stages = [dataset]
    for stage in stages:
        stages += stage._inputs()
    return stages


def dataset_functions(stage: tf.data.Dataset) -> list[Any]:
    """Return the traced functions of this stage alone, such as that of a `map`."""
    return [wrapper.function for wrapper in stage._functions()]


def untracked_variable(value: int, name: str) -> tf.Variable:
    """Make an int64 variable during a trace. A dataset's functions would refuse a `tf.Variable`."""
    from tensorflow.python.ops.resource_variable_ops import ResourceVariable

    with tf.init_scope():
        return ResourceVariable(value, dtype=tf.int64, trainable=False, name=name)


@functools.cache
def allow_nested_functions() -> None:
    """Run a `tf.function` eagerly when it is called on an inter-op thread, inside a `tf.py_function`.

    It would wait for ever once all of those threads are in one.
    """
    count = tf.config.threading.get_inter_op_parallelism_threads()
    all_busy = threading.Barrier(count, timeout=_PROBE_TIMEOUT_S)

    def occupied_thread() -> int:
        # A pool that was made earlier, with fewer threads, never fills the barrier.
        with contextlib.suppress(threading.BrokenBarrierError):
            all_busy.wait()
        return threading.get_ident()

    probe = tf.function(lambda: tf.py_function(occupied_thread, [], tf.int64), autograph=False)
    traced_probe = probe.get_concrete_function()
    with ThreadPoolExecutor(count) as callers:
        found = list(callers.map(lambda _: (int(traced_probe()), threading.get_ident()), range(count)))
    pool_threads = {thread for thread, caller in found if thread != caller}

    def call(original: Callable, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if threading.get_ident() in pool_threads and tf.executing_eagerly():
            return function.python_function(*arguments, **named)
        return original(function, *arguments, **named)

    if pool_threads:
        permanent.intercept(type(probe), "__call__", call)


@contextlib.contextmanager
def functions_inlined() -> Iterator[None]:
    """Run the body of each `tf.function` on this thread. An earlier trace would show nothing of it."""
    thread = threading.get_ident()

    def call(original: Callable, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if threading.get_ident() == thread:
            # After one of these errors, it needs AutoGraph.
            with contextlib.suppress(tf.errors.OperatorNotAllowedInGraphError, TypeError):
                return function.python_function(*arguments, **named)
        return original(function, *arguments, **named)

    with Patches() as patches:
        patches.intercept(type(tf.function(print)), "__call__", call)
        yield


def replace_gradient_operations(patches: Patches, bias: Callable, kernel: Callable) -> None:
    """Have gradients call these for `BiasAddGrad` and `Conv2DBackpropFilter`."""
    if features.QUICK_CONVOLUTIONS.is_usable():
        from tensorflow.python.ops import gen_nn_ops

        patches.replace(gen_nn_ops, "bias_add_grad", bias)
        patches.replace(gen_nn_ops, "conv2d_backprop_filter", kernel)
