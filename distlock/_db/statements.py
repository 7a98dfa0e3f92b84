"""Classifies SQL text, to find transaction control and to select the fastest fencing method.

The text never exempts a query from the fence: the database decides whether a `READ` has written.
"""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from string.templatelib import Template

from distlock.exceptions import LockError

from .origins import Origin
from .typed import Cursor


class Kind(enum.IntEnum):
    #: One query, which is probably read-only.
    READ = enum.auto()
    #: One INSERT, UPDATE or DELETE.
    WRITE = enum.auto()
    #: A procedure or DDL, which on MySQL can commit the open transaction.
    MAY_COMMIT = enum.auto()
    #: Any other statement, or several reads and writes.
    OTHER = enum.auto()
    #: SET of a constant, or PRAGMA, which may have to be a transaction's first statement.
    SETTING = enum.auto()
    BEGIN = enum.auto()
    COMMIT = enum.auto()
    ROLLBACK = enum.auto()
    SAVEPOINT = enum.auto()
    RELEASE = enum.auto()
    ROLLBACK_TO = enum.auto()
    #: Several statements, of which some control the transaction. See `split_script`.
    SCRIPT = enum.auto()


#: Django's method that sends a statement, called as `run(sql, params)`.
type Run = Callable[[object, object], object]


@dataclass(slots=True)
class Statement:
    cursor: Cursor
    kind: Kind
    #: Whether the statement counts as a write, whose commit makes a retry of the request unsafe.
    may_write: bool
    #: Django's execute method, or `None` for a call such as `copy`, which the caller sends.
    run: Run | None = None
    #: The caller's query, which may be `bytes` or a psycopg object instead of a `str`.
    sql: object = None
    params: object = None
    many: bool = False
    origin: Origin = Origin.UNKNOWN
    #: Whether the statement is sent under a fence, in autocommit.
    is_fenced: bool = False
    result: object = None

    def send(self, sql: str | None = None) -> None:
        """Send `sql`, which embeds the statement, or by default `self.sql`. Set `result`."""
        assert self.run
        self.result = self.run(sql or self.sql, self.params)


DML = frozenset({Kind.READ, Kind.WRITE})
CONTROL = frozenset(
    {Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, Kind.SAVEPOINT, Kind.RELEASE, Kind.ROLLBACK_TO}
)

_BY_FIRST_WORD = {
    word: kind
    for kind, words in {
        Kind.READ: "SELECT WITH VALUES TABLE EXPLAIN SHOW DESCRIBE DESC FETCH",
        Kind.WRITE: "INSERT UPDATE DELETE MERGE REPLACE",
        Kind.MAY_COMMIT: "CALL EXECUTE ALTER CREATE DROP RENAME TRUNCATE",
        Kind.SETTING: "SET RESET PRAGMA USE",
        Kind.BEGIN: "BEGIN START",
        Kind.COMMIT: "COMMIT END",
        Kind.ROLLBACK: "ROLLBACK ABORT",
        Kind.SAVEPOINT: "SAVEPOINT",
        Kind.RELEASE: "RELEASE",
    }.items()
    for word in words.split()
}

_FIRST_WORD = re.compile(r"(?:[\s(]|--.*|/\*(?!M?!)[\s\S]*?\*/)*+(\w*)")
_TEXT_OR_COMMENT = re.compile(
    r"""(?<!\w)[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*+'|"[^"]*+"|`[^`]*+`"""
    r"|(?<!\w)(\$(?:[^\W\d]\w*)?\$).*?\1|--[^\n]*+|/\*(?!M?!).*?\*/",
    re.DOTALL,
)
# On MySQL, SET can evaluate a function call or a subquery, or prefix another statement.
_SET_WITH_CODE = re.compile(r"\s*SET\b(?:\s+STATEMENT\b|[^(]*\()")
_TEMPORARY_TABLE = re.compile(r"\s*(?:CREATE|DROP)\s+TEMPORARY\b")
_SET_TRANSACTION = re.compile(r"\s*SET\s+TRANSACTION\b", re.IGNORECASE)
# A compound statement contains nested statements, and its END is not a COMMIT.
_COMPOUND = re.compile(r"\bCREATE\b[^;]*\bBEGIN\b|\bBEGIN\s+NOT\s+ATOMIC\b")


def render_query(query: object, driver_cursor: object) -> str:
    """Return the text of `query` for classification, or "" if it cannot be rendered."""
    if isinstance(query, str):
        return query
    if isinstance(query, bytes):
        return query.decode(errors="replace")
    try:
        if isinstance(query, Template):
            return str(import_module("psycopg.sql").as_string(query, driver_cursor))
        return str(query.as_string(driver_cursor))  # type: ignore[attr-defined]
    except Exception:  # the driver reports an invalid query when it is sent
        return ""


def parse_savepoint_name(sql: str) -> str:
    [(text, code), *_] = _split_statements(sql)
    return text[: len(code.rstrip())].split()[-1].strip('"`').lower()


def split_script(sql: str, in_transaction: bool) -> tuple[list[str], str, list[str]]:
    """Split `sql` into opening control statements, a body, and closing control statements."""
    parts = _split_statements(sql)
    body_indexes = [index for index, (_, code) in enumerate(parts) if not _is_control(code)]
    first, last = (
        (body_indexes[0], body_indexes[-1] + 1) if body_indexes else (len(parts), len(parts))
    )
    if len(body_indexes) < last - first:
        raise LockError(
            "Under a lock, one string of SQL cannot start or end a transaction between its other "
            "statements, which would then not be fenced. Send each in a call of its own."
        )
    texts = [text for text, _ in parts]
    opening, closing = texts[:first], texts[last:]
    if not in_transaction and not any(_classify_first_word(text) is Kind.BEGIN for text in opening):
        # The server would have run `sql` as one implicit transaction.
        opening, closing = ["BEGIN", *opening], [*closing, "COMMIT"]
    return opening, ";".join(texts[first:last]), closing


def _classify_first_word(sql: str) -> Kind:
    word = _FIRST_WORD.match(sql)[1].upper()  # type: ignore[index]
    return _BY_FIRST_WORD.get(word, Kind.OTHER)


def classify_sql(sql: str) -> Kind:
    kind = _classify_first_word(sql)
    if ";" not in sql and kind not in (Kind.SETTING, Kind.ROLLBACK, Kind.MAY_COMMIT):
        return kind
    codes = [code for _, code in _split_statements(sql)]
    if _COMPOUND.search(";".join(codes)):
        return Kind.MAY_COMMIT
    kinds = set(map(_classify_code, codes))
    if len(codes) == 1:
        # The server may parse quotes differently, and find a second statement after a semicolon.
        may_be_several = kind is Kind.READ and ";" in sql.rstrip("; \t\r\n")
        return Kind.OTHER if may_be_several else kinds.pop()
    if any(map(_is_control, codes)):
        return Kind.SCRIPT
    if kinds == {Kind.SETTING}:
        return Kind.SETTING
    return Kind.OTHER if kinds <= {Kind.READ, Kind.WRITE, Kind.SETTING} else Kind.MAY_COMMIT


def _classify_code(code: str) -> Kind:
    kind = _classify_first_word(code)
    if kind is Kind.ROLLBACK and "TO" in code.split():
        return Kind.ROLLBACK_TO
    return Kind.OTHER if _SET_WITH_CODE.match(code) or _TEMPORARY_TABLE.match(code) else kind


def _is_control(code: str) -> bool:
    return _classify_first_word(code) in CONTROL or bool(_SET_TRANSACTION.match(code))


def _split_statements(sql: str) -> list[tuple[str, str]]:
    """Return each statement of `sql` verbatim, and uppercased with literals and comments masked."""
    parts, start = [], 0
    for code in _TEXT_OR_COMMENT.sub(_blank_match, sql).split(";"):
        if code.strip():
            parts.append((sql[start : start + len(code)], code.upper()))
        start += len(code) + 1
    return parts


def _blank_match(match: re.Match[str]) -> str:
    # A quoted identifier stays an identifier, since it may name a savepoint.
    return ("_" if match[0][0] in '"`' else " ") * len(match[0])
