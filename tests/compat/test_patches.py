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
