"""The one walk over a script's objects gives the paths that checkpoints know them by."""

import types

from orchestrator.engine.python_state.object_graph import children_of, reachable, walk


def test_an_object_has_its_shortest_path_and_skipped_ones_are_not_entered():
    shared = []
    skipped = [[]]
    root = {"deep": [shared], "near": shared, "skipped": skipped}
    shared.append(root)
    paths = [path for path, _ in walk([("root", root)], children_of, [skipped])]
    assert paths == ["root", "root['deep']", "root['near']"]


def test_a_leaf_is_yielded_at_each_of_its_paths():
    root = types.SimpleNamespace(patience=3, cooldown=3)
    entries = walk([("root", root)], children_of, is_leaf=lambda value: isinstance(value, int))
    assert [path for path, value in entries if value == 3] == ["root.patience", "root.cooldown"]


def test_equal_objects_are_each_reached_once_and_scalars_never():
    first = [1.5, b"bytes"]
    assert list(reachable([[first, list(first), first]], iter))[1:] == [first, first]
