"""Other libraries' private names, which features declare, and all patches stay in `orchestrator/compat/`."""

import ast
import re
from pathlib import Path

import pytest

import orchestrator
from tests.compat.hiding import NAMES

PACKAGE = Path(orchestrator.__file__).parent
PRIVATE_PATH = re.compile(
    r"(keras\.src|(tensorflow|tf)\.(python|core)|mlflow\.(store|utils))\b"
    r"|(keras|tensorflow|tf|mlflow|ray|hydra|omegaconf)(\.\w+)*\._[a-zA-Z]"
)
# Python documents these, despite the underscore. `_run_exitfuncs` is the exception, and is Python's too.
PYTHONS_OWN = {"_asdict", "_replace", "_fields", "_exit", "_getframe", "_run_exitfuncs"}
KERAS_OR_TENSORFLOW = re.compile(r"keras\.src|tensorflow\.(python|core)")
# The first lists the names. The second only compares them with the modules that are imported.
NEED_NO_DECLARATION = {"features.py", "keras_import.py"}
OF_KERAS_HUB = re.compile("_self_attention|_feedforward|_dropout_layer")  # held to one minor release
# Python means programs to set these.
SETTINGS = {"sys.argv", "sys.stdin", "sys.stdout", "sys.stderr", "sys.excepthook", "tempfile.tempdir"}
PATCHING_CALL = re.compile(
    r".*\.(intercept|intercept_on_import)|.*([pP]atches(\(\))?|permanent)\.(replace|wrap)"
    r"|(wrapt\.)?(wrap_function_wrapper|wrap_object|patch_function_wrapper|apply_patch)"
)


def private_names(source):
    """Private import paths, and private attributes that are neither of `self` nor of a class in this file."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_self(node.value)}
    for node in nodes:
        paths, attribute = [], ""
        match node:
            case ast.Import():
                paths = [alias.name for alias in node.names]
            case ast.ImportFrom():
                paths = [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Constant(value=str()):
                paths = [node.value]
            case ast.Attribute():
                paths, attribute = [f"{getattr(node.value, 'id', '')}.{node.attr}"], node.attr
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant() as name, *_]
            ):
                attribute = name.value
        yield from filter(PRIVATE_PATH.match, paths)
        if re.match("_[a-zA-Z]", attribute) and attribute not in own and attribute not in PYTHONS_OWN:
            yield attribute


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def undeclared_names(source):
    """Return the private names of Keras and TensorFlow in `source` that no feature declares."""
    declared = [name.replace(":", ".") for name in NAMES]
    attributes = {part for name in declared for part in name.split(".")}
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    paths = list(private_names(source))
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            paths.append(f"{imported[node.value.id]}.{node.attr}")
    undeclared = set()
    for path in paths:
        if KERAS_OR_TENSORFLOW.match(path):
            is_declared = any(f"{name}.".startswith(f"{path}.") for name in declared)
        else:
            is_declared = not path.startswith("_") or path in attributes or OF_KERAS_HUB.match(path)
        if not is_declared:
            undeclared.add(path)
    return sorted(undeclared)


def test_a_feature_declares_each_private_name_of_keras_and_tensorflow_that_compat_uses():
    found = []
    for file in (PACKAGE / "compat").glob("*.py"):
        source = file.read_text("utf-8")
        imports_them = re.search(r"^\s*(import|from) (keras|tensorflow)\b", source, re.MULTILINE)
        if (imports_them or file.name.startswith("tf_")) and file.name not in NEED_NO_DECLARATION:
            found += [f"{file.name}: {name}" for name in undeclared_names(source)]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "from tensorflow.python.eager import tape",
        "from tensorflow.python.eager import context\ncontext.async_wait()",
        "import keras.src.saving",
        "layer._inbound_nodes",
    ],
)
def test_each_way_to_use_an_undeclared_name_is_found(source):
    assert undeclared_names(source)


def test_no_private_name_of_another_library_is_used_outside_compat():
    files = (file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE / "compat")
    found = [
        f"{file.relative_to(PACKAGE)}: {name}" for file in files for name in private_names(file.read_bytes())
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "from tensorflow.python.eager import context",
        "from hydra import _internal",
        "import ray._private.worker",
        "keras.src.utils.naming",
        "model._flatten_layers()",
        "getattr(output, '_keras_logits', None)",
        "sys.modules['tensorflow.python.autograph']",
    ],
)
def test_each_way_to_reach_a_private_name_is_found(source):
    assert list(private_names(source))


def imports(nodes):
    """Yield each name that an import binds, with the dotted name that it imports."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def imports_mock(source):
    nodes = ast.walk(ast.parse(source))
    return any(origin.partition(".")[0] in ("unittest", "mock") for _, origin in imports(nodes))


def patches_in(source):
    """Yield the attributes of other libraries that `source` sets, and its calls that make patches."""
    nodes = list(ast.walk(ast.parse(source)))
    # These two are also passed in, by code that must not import them.
    libraries = {"tf", "keras"}
    libraries |= {name for name, origin in imports(nodes) if not origin.startswith("orchestrator")}
    for node in nodes:
        target = ""
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                target = ast.unparse(node)
            case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[owner, *_]):
                target = ast.unparse(owner)
            case ast.Call() if PATCHING_CALL.fullmatch(ast.unparse(node.func)):
                yield ast.unparse(node.func)
        # `terminal.py` sets the standard streams by their names.
        if target.partition(".")[0] in libraries and target not in {*SETTINGS, "sys"}:
            yield target


def test_the_source_does_not_use_mock():
    files = [file for file in PACKAGE.rglob("*.py") if imports_mock(file.read_bytes())]
    assert [str(file.relative_to(PACKAGE)) for file in files] == []


@pytest.mark.parametrize("source", ["from unittest import mock", "import unittest.mock as m", "import mock"])
def test_each_way_to_import_mock_is_found(source):
    assert imports_mock(source)


def test_no_other_library_is_patched_outside_compat():
    files = (file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE / "compat")
    found = [
        f"{file.relative_to(PACKAGE)}: {name}" for file in files for name in patches_in(file.read_bytes())
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "keras.Model.fit = fit",
        "import os\nos.stat, other = stat, 0",
        "from threading import Thread\nsetattr(Thread, 'start', start)",
        "wrapt.wrap_function_wrapper(os, 'chdir', chdir)",
        "patches.replace(kind, 'call', call)",
        "stack.intercept(kind, 'call', call)",
    ],
)
def test_each_way_to_patch_is_found(source):
    assert list(patches_in(source))
