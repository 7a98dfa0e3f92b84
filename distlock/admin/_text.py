"""Formats lock names and labels for HTML, the admin log and URLs."""

import re
from contextlib import suppress
from hashlib import sha256
from urllib.parse import unquote_to_bytes

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from django.utils.translation import gettext as _

from distlock._conf.text import escape_invisible
from distlock._core.records import HolderInfo, WaiterInfo
from distlock._redis.commands import decode, encode

#: The maximum slug length: servers limit request lines and Referer headers to a few kilobytes.
MAX_SLUG_LENGTH = 1000
DIGEST_PREFIX = "~~"
#: The maximum displayed name length in characters, equal to that of `LogEntry.object_repr`.
MAX_DISPLAY_LENGTH = 200

# Escape a leading dot too, because browsers resolve the path segments "." and "..".
_UNSAFE_IN_PATH = re.compile(rb"[^A-Za-z0-9.:-]|^\.")
#: Matches line break positions: after punctuation in a path or lock name, and before a task id.
_BREAK_POINT = re.compile(r"(?<=[^\W_][.:/_])(?=[^\W_])|(?<=\w)(?=\[)")
#: Matches a word that could overflow a column, and therefore may wrap at any character.
_LONG_WORD = re.compile(r"\S{19}")


def render_text(text: str) -> SafeString:
    """Return `escape_invisible(text)` as HTML that wraps after punctuation, not inside a word."""
    return mark_safe("<wbr>".join(map(_render_segment, _BREAK_POINT.split(text))))


def _render_segment(segment: str) -> str:
    template = '<span class="distlock-escape">{}</span>'
    html = "".join(
        escape(char) if char.isprintable() else format_html(template, escape_invisible(char))
        for char in segment
    )
    is_long = _LONG_WORD.search(escape_invisible(segment))
    return f'<span class="distlock-words">{html}</span>' if is_long else html


def truncate_name(name: str) -> str:
    return name[:MAX_DISPLAY_LENGTH] + "…" * (len(name) > MAX_DISPLAY_LENGTH)


def split_query(query: str) -> set[str]:
    """Split `query` into words, without the ellipsis that `truncate_name()` appends."""
    return {word.removesuffix("…") or word for word in query.split()}


def format_process(participant: HolderInfo | WaiterInfo) -> str:
    return _("pid %(pid)d on %(host)s") % {
        "pid": participant.pid,
        "host": escape_invisible(participant.host),
    }


def format_participant(participant: HolderInfo | WaiterInfo) -> str:
    process = format_process(participant)
    return f"{escape_invisible(participant.label)}, {process}" if participant.label else process


def encode_slug(name: str) -> str:
    """Encode `name` as a path segment that no browser or proxy rewrites: "~" replaces "%"."""
    slug = _UNSAFE_IN_PATH.sub(lambda byte: b"~%02X" % byte[0][0], encode(name))
    if len(slug) > MAX_SLUG_LENGTH:
        return DIGEST_PREFIX + sha256(slug).hexdigest()
    return slug.decode()


def decode_slug(slug: str) -> str:
    """Invert `encode_slug()` for a `slug` that is not a digest. Raises `ValueError`."""
    return decode(unquote_to_bytes(slug.replace("~", "%")))


def format_slug(slug: str) -> str:
    """Return the escaped name that `slug` encodes, or `slug` if it cannot be decoded."""
    with suppress(ValueError):
        if not slug.startswith(DIGEST_PREFIX):
            return escape_invisible(decode_slug(slug))
    return escape_invisible(slug)
