"""HTML and SVG in which text stays text: whatever is not `Markup` is escaped."""

import html
import re
from collections.abc import Iterable

# XML forbids these even when escaped, and one of them makes a browser refuse the whole picture.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_VOID = {"meta", "link", "input"}


class Markup(str):
    """Text that is already markup."""


Content = str | Iterable["Content"]


def render(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(_FORBIDDEN.sub("\ufffd", content)))
    return Markup("".join(map(render, content)))


def tag(element: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """An element. `class_` is `class`, `text_anchor` is `text-anchor`, and None leaves an attribute out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{render(_attribute(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    if element in _VOID:
        return Markup(f"<{element}{written}>")
    return Markup(f"<{element}{written}>{render(children)}</{element}>")


def _attribute(value: str | float) -> str:
    return value if isinstance(value, str) else f"{round(float(value), 2):g}"
