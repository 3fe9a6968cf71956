"""keras-hub's list of presets, read from its source: importing it would start TensorFlow."""

import ast
import importlib.util
from pathlib import Path


def kaggle_handles() -> dict[str, str]:
    """Return each built-in preset's name, with its handle on Kaggle Models."""
    spec = importlib.util.find_spec("keras_hub")
    assert spec and spec.origin
    handles = {}
    for file in sorted(Path(spec.origin).parent.glob("src/models/*/*_presets.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            for name, entry in _items(node).items():
                if isinstance(handle := _items(entry).get("kaggle_handle"), ast.Constant):
                    handles[name] = str(handle.value).removeprefix("kaggle://")
    return handles


def _items(node: ast.AST) -> dict[str, ast.expr]:
    if not isinstance(node, ast.Dict):
        return {}
    pairs = zip(node.keys, node.values, strict=True)
    return {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
