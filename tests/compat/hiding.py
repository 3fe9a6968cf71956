"""Make private names of Keras and TensorFlow vanish, as they would in a release that has renamed them."""

import contextlib
import inspect
import pkgutil
import sys
from unittest import mock

from orchestrator.compat import features, private_names

FEATURES = [value for value in vars(features).values() if isinstance(value, private_names.PrivateNames)]
NAMES = sorted({name for feature in FEATURES for name in feature.names})


@contextlib.contextmanager
def hidden(*names):
    """Our code gets an `AttributeError` for these names. The libraries themselves go on using them."""
    is_present = private_names.is_present
    owners = [_owner_and_attribute(name) for name in names]
    private_names._warn_once.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(
                private_names, "is_present", lambda name: name not in names and is_present(name)
            )
        )
        for owner, attribute in owners:
            if inspect.ismodule(owner):
                stack.callback(setattr, owner, "__class__", type(owner))
                owner.__class__ = type(
                    "Module", (type(owner),), {"__getattribute__": _refusing(type(owner), attribute)}
                )
            elif not inspect.isfunction(owner):
                kind = owner if inspect.isclass(owner) else type(owner)
                stack.enter_context(mock.patch.object(kind, "__getattribute__", _refusing(kind, attribute)))
        yield


def command_without(names, *arguments):
    """Run a command in a process of `tests.workloads.script.launch`, with these names hidden."""
    from tests.workloads.script.launch import _command

    with hidden(*names):
        _command(list(arguments), None, None)


def _owner_and_attribute(name):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), attribute


def _refusing(kind, attribute):
    look_up = kind.__getattribute__

    def refuse_to_us(instance, name):
        if name == attribute and _is_asked_by_us():
            raise AttributeError(name)
        return look_up(instance, name)

    return refuse_to_us


def _is_asked_by_us():
    frame = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("orchestrator.")
