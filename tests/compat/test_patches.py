import sys
import types

import pytest

from orchestrator.compat.patches import Patches


class Base:
    def inherited(self):
        return "base"


class Library(Base):
    @staticmethod
    def double(number):
        return 2 * number


def test_patches_are_undone_in_reverse_order_even_after_an_error():
    before = dict(vars(Library))
    with pytest.raises(KeyError), Patches() as patches:
        patches.replace(Library, "inherited", lambda self: "patched")
        patches.wrap(Library, "double", lambda double: lambda number: double(number) + 1)
        patches.wrap(Library, "double", lambda double: lambda number: double(number) * 10)
        assert Library().inherited() == "patched"
        assert Library.double(1) == 30
        raise KeyError

    assert dict(vars(Library)) == before
    assert Library().double(1) == 2


def test_an_interceptor_ends_even_where_other_code_has_kept_it_or_patched_over_it():
    library = types.SimpleNamespace(absolute=abs)
    with Patches() as patches:
        patches.intercept(library, "absolute", lambda original, number: original(number) + 1)
        kept = library.absolute
        assert (kept(-1), kept.__name__) == (2, "abs")
        library.absolute = lambda number: 10 * kept(number)

    assert (kept(-1), library.absolute(-1)) == (1, 10)


def test_a_module_is_patched_only_if_it_is_imported_in_time(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with Patches() as patches:
        for name in ("imported_early", "imported_late"):
            (tmp_path / f"{name}.py").write_text("def answer(): return 1")
            patches.intercept_on_import(name, "answer", lambda original: original() + 1)
        early = __import__("imported_early")
        assert early.answer() == 2

    assert (early.answer(), __import__("imported_late").answer()) == (1, 1)


def test_a_listener_hears_its_audit_events_until_it_is_undone():
    heard = []
    with Patches() as patches:
        patches.listen(["test.wanted"], lambda _event, arguments: heard.extend(arguments))
        sys.audit("test.wanted", 1)
        sys.audit("test.other", 2)
    sys.audit("test.wanted", 3)

    assert heard == [1]
