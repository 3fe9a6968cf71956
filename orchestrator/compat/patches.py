"""The one way in which this package changes another library."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    """Patches of other libraries, which `close()` or the end of a `with` block undoes in reverse order."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that the module, class or object `owner` has or inherits."""
        original = inspect.getattr_static(owner, name, None)
        was_own = name in vars(owner)
        setattr(owner, name, value)
        if was_own:
            self.callback(setattr, owner, name, original)
        else:
            self.callback(delattr, owner, name)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute with what `wrapper` makes of its present value."""
        self.replace(owner, name, wrapper(getattr(owner, name)))
