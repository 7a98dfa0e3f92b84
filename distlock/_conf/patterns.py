"""Groups lock names into patterns, such as `order:*` for `order:7` and `order:8`."""

import re
from collections.abc import Collection
from functools import lru_cache

from distlock._redis.commands import decode

#: Names are truncated to this length, which bounds the cost of the regular expressions.
_MAX_LENGTH = 200
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
#: Matches a UUID or a hex digest whose digits were translated with `_ZEROS`.
_RANDOM_ID = re.compile(rb"[0a-f]{8}(?:-[0a-f]{4}-[0a-f]{4}-[0a-f]{4}-[0a-f]{12}|[0a-f]{24,})")
#: Matches an email address, or a word that contains a digit.
_VALUE = re.compile(r"(?<![^:/\s])[^:/\s@]*@[^:/\s]*|(?<![^\W_])[^\W\d_]*\d[^\W_]*")
_FIELD = re.compile(r"\{[^{}]*\}")
#: Matches a template field's value: text without a colon, or a model instance's lock name.
_FIELD_VALUE = r"(?:[\w*]+\.[\w*]+:)?[^:]*"
_ADJACENT_WILDCARDS = re.compile(r"\*(?:[^\w:]*\*)+")


def get_pattern(name: str, template: str | None = None) -> str:
    """Return `template` if `_is_descriptive(template)`, or else a pattern derived from `name`.

    A derived pattern has `*` for each value, or else for the text after the last colon.
    """
    if template and _is_descriptive(template):
        return template
    # Replacing digits with zeros lets most names share a cache entry.
    masked = name[:_MAX_LENGTH].encode("utf-8", "surrogatepass").translate(_ZEROS)
    return _derive_pattern(masked if len(masked) < 32 else _RANDOM_ID.sub(b"0", masked))


def group_patterns(patterns: Collection[str]) -> dict[str, str]:
    """Map each of `patterns` to a group key. Patterns for the same lock names share a key.

    The key of `order:{pk}` and `order:{order_id}` is `order:*`. A derived pattern, such as
    `order:eu-*`, gets the key of the most specific template that matches the pattern.
    """
    keys = {pattern: _FIELD.sub("*", pattern) for pattern in patterns if _is_descriptive(pattern)}
    ranked_keys = sorted(set(keys.values()), key=lambda key: (key.count("*") - len(key), key))
    matchers = [(key, _compile_matcher(key)) for key in ranked_keys]
    return {
        pattern: keys.get(pattern)
        or next((key for key, matcher in matchers if matcher.fullmatch(pattern)), pattern)
        for pattern in patterns
    }


@lru_cache(maxsize=1024)
def _is_descriptive(template: str) -> bool:
    """Return whether `template` has both a `{field}` and a letter in its literal text."""
    literal_text, field_count = _FIELD.subn("", template)
    return field_count > 0 and any(map(str.isalpha, literal_text))


def _compile_matcher(key: str) -> re.Pattern[str]:
    """Return a regular expression for the patterns that are derived from the names of `key`."""
    # `_derive_pattern()` also masks a literal word with a digit, such as `v2` in `v2:order:*`.
    literals = [
        f"(?:{re.escape(text)}|{re.escape(_VALUE.sub('*', text))})"
        for text in _ADJACENT_WILDCARDS.sub("*", key).split("*")
    ]
    return re.compile(_FIELD_VALUE.join(literals))


@lru_cache(maxsize=1024)
def _derive_pattern(name: bytes) -> str:
    pattern, value_count = _VALUE.subn("*", decode(name))
    if value_count:
        return _ADJACENT_WILDCARDS.sub("*", pattern) if value_count > 1 else pattern
    prefix, colon, _ = pattern.rpartition(":")
    return f"{prefix}:*" if colon else pattern
