"""Normalization, escaping and spelling suggestions for arbitrary names and labels."""

import difflib
import unicodedata
from collections.abc import Collection


def normalize_text(text: str) -> str:
    """Return `text` case-folded and NFKC-normalized, for comparison in searches."""
    return unicodedata.normalize("NFKC", text).casefold()


def escape_invisible(text: str) -> str:
    """Return `text` with each unprintable character as a Python escape, such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def suggest_name(name: str, valid_names: Collection[str]) -> str:
    matches = difflib.get_close_matches(name, valid_names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Use {', '.join(valid_names)}."
