"""The one way in which this package changes another library."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import wrapt

AuditListener = Callable[[str, tuple], None]
_audit_listeners: dict[str, list[AuditListener]] = {}


class Patches(contextlib.ExitStack):
    """Patches of other libraries, which `close()` or the end of a `with` block undoes in reverse order."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of the module, class or object `owner`, which may inherit it or lack it."""
        self.callback(_set_attribute(owner, name, value))

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute with what `wrapper` makes of its present value."""
        self.replace(owner, name, wrapper(getattr(owner, name)))

    def intercept(self, owner: Any, name: str, interceptor: Callable) -> None:
        """Send the calls of a function or a method to `interceptor(original, *arguments, **named)`.

        Other code may keep the replacement, or patch it in turn. Undoing leaves such a patch in place, and
        the replacement only calls the original from then on.
        """
        original = getattr(owner, name)
        target: Callable = functools.partial(interceptor, original)

        @functools.wraps(original)
        def replacement(*arguments: Any, **named: Any) -> Any:
            return target(*arguments, **named)

        restore = _set_attribute(owner, name, replacement)

        @self.callback
        def undo() -> None:
            nonlocal target
            target = original
            if vars(owner).get(name) is replacement:
                restore()

    def intercept_on_import(self, module: str, path: str, interceptor: Callable) -> None:
        """Intercept the function at a dotted path in a module, once something else has imported that."""
        *owners, name = path.split(".")

        def intercept(imported: Any) -> None:
            self.intercept(functools.reduce(getattr, owners, imported), name, interceptor)

        self.on_import(module, intercept)

    def on_import(self, module: str, hook: Callable[[Any], None]) -> None:
        """Call `hook` with a module as soon as it is imported, which may be now."""
        wrapt.register_post_import_hook(self.until_undone(hook), module)

    def until_undone(self, hook: Callable[..., None]) -> Callable[..., None]:
        """Return a hook that does nothing once the patches are undone, for a registry that never forgets."""
        hooks = [hook]
        self.callback(hooks.clear)

        def call(*arguments: Any) -> None:
            for each in hooks:
                each(*arguments)

        return call

    def listen(self, events: Iterable[str], listener: AuditListener) -> None:
        """Call `listener(event, arguments)` at these audit events."""
        if not _audit_listeners:
            sys.addaudithook(_on_audit_event)  # Python cannot remove one, so all listeners share it
        for event in events:
            listeners = _audit_listeners.setdefault(event, [])
            listeners.append(listener)
            self.callback(listeners.remove, listener)


# These are never undone. They go with what a process cannot take back, such as TensorFlow's thread pools.
permanent = Patches()


def _set_attribute(owner: Any, name: str, value: Any) -> Callable[[], None]:
    """Set an attribute, and return the function that puts back what was there."""
    original = inspect.getattr_static(owner, name, None)
    was_own = name in vars(owner)
    setattr(owner, name, value)
    if was_own:
        return functools.partial(setattr, owner, name, original)
    return functools.partial(delattr, owner, name)


def _on_audit_event(event: str, arguments: tuple) -> None:
    if event in _audit_listeners:
        for listener in tuple(_audit_listeners[event]):
            listener(event, arguments)
