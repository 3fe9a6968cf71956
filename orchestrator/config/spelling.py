"""How the values in an override were typed. Hydra forgets that: it reads `1.10` as 1.1."""

import re

# A comma within any of these but the last separates nothing.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|\\.|.""", re.DOTALL)
_LISTING_FUNCTION = re.compile(r"(?:sweep\s*=\s*)?(?:choice|shuffle|sort)\s*\((.*)\)", re.DOTALL)


def typed_items(text: str) -> list[str]:
    """Split text at the commas that are outside all brackets and quotes."""
    items = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def typed_choices(text: str) -> list[str]:
    """Return the values that a sweep lists, also within `choice`, `shuffle` and `sort`."""
    items = [item for item in typed_items(text) if not re.match(r"reverse\s*=", item)]
    if len(items) == 1 and (call := _LISTING_FUNCTION.fullmatch(items[0])):
        return typed_choices(call[1])
    return items


def typed_entries(text: str) -> dict[str, str]:
    """Return the values of a mapping such as `{a:1.10,b:2}`, by key."""
    pairs = (item.partition(":") for item in typed_items(text[1:-1]))
    return {key.strip(): value.strip() for key, _, value in pairs}


def is_literal(text: str) -> bool:
    """Return whether the text is one bare word, without quotes, brackets, escapes or an interpolation."""
    return bool(re.fullmatch(r"[\w.+-]+", text))
