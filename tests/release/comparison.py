"""Compare what this version gives with what the release gave."""

import math


def differences(released, found, path=""):
    """A line for each thing that is gone or has changed. A new key of a dict is no difference.

    Floats need only be close, because another processor adds in another order.
    """
    if isinstance(released, dict) and isinstance(found, dict):
        for name, value in released.items():
            if name in found:
                yield from differences(value, found[name], f"{path}[{name}]")
            else:
                yield f"{path}[{name}] is gone"
    elif isinstance(released, list) and isinstance(found, list) and len(released) == len(found):
        for index, pair in enumerate(zip(released, found, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif not _is_close(released, found):
        yield f"{path} was {released!r}, and is {found!r}"


def _is_close(released, found):
    if isinstance(released, float) and isinstance(found, float):
        return math.isclose(released, found, rel_tol=1e-3, abs_tol=1e-4)
    return released == found


def changed_facts(released, found):
    """The same for flat facts, which must be equal."""
    return [
        f"{name} was {value!r}, and is {found[name]!r}" if name in found else f"{name} is gone"
        for name, value in released.items()
        if name not in found or found[name] != value
    ]
