"""Other libraries' private names stay in `orchestrator/compat/`."""

import ast
import re
from pathlib import Path

import pytest

import orchestrator

PACKAGE = Path(orchestrator.__file__).parent
PRIVATE_PATH = re.compile(
    r"(keras\.src|(tensorflow|tf)\.(python|core)|mlflow\.(store|utils))\b"
    r"|(keras|tensorflow|tf|mlflow|ray|hydra|omegaconf)(\.\w+)*\._[a-zA-Z]"
)
# Python documents these, despite the underscore. `_run_exitfuncs` is the exception, and is Python's too.
PYTHONS_OWN = {"_asdict", "_replace", "_fields", "_exit", "_getframe", "_run_exitfuncs"}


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
