"""From the text of a Query or Parse message to its Script, with no cache."""

import gc
import re
from codecs import BOM_UTF8
from typing import Final

from pgguard.sql import lexer
from pgguard.sql.bulk import LONG_TEXT, thin
from pgguard.sql.classify import classify
from pgguard.sql.copying import replace
from pgguard.sql.encodings import codec
from pgguard.sql.facts import Dialect, Kind, Naming, Problem, Script, Statement
from pgguard.sql.guessing import guess
from pgguard.sql.keys import with_key, with_key_comments
from pgguard.sql.limits import (
    MAX_DISTINCT_STATEMENTS,
    MAX_NAMES,
    MAX_SQL_BYTES,
    MAX_STATEMENTS,
    TooLargeError,
)
from pgguard.sql.parser import Node, UnreadableError, parse
from pgguard.sql.shape import redact_shape
from pgguard.sql.versions import respell

__all__ = ["analyze", "analyze_shallow", "guess", "oversize"]

_NO_STATEMENT: Final = Statement(Kind.SESSION, "COMMENT")
_FORGETS_PREPARED: Final = re.compile(rb"\bdeallocate\b", re.IGNORECASE)


def analyze(text: bytes, dialect: Dialect) -> Script:
    """Reads any text and never raises. It can take seconds, so it belongs in a worker process."""
    collecting = gc.isenabled()
    gc.disable()  # a tree has no cycles, and the collector would search it again and again
    try:
        return _analyze(text, dialect, True, None)
    except (MemoryError, RecursionError):
        return guess(text, Problem(True, "there is not enough memory to parse the text"))
    finally:
        if collecting:
            gc.enable()


def analyze_shallow(text: bytes, dialect: Dialect, shape: bytes | None) -> Script | None:
    """The same answer as `analyze`, or None for a tree so deep that it belongs in a worker.

    `shape` is the text's, if it has one. Then it need not be searched for anything subtle.
    """
    try:
        return _analyze(text, dialect, False, shape)
    except RecursionError:
        return None


def oversize(size: int) -> Problem:
    return Problem(True, f"the text is {size:,} bytes long, and the limit is {MAX_SQL_BYTES:,}")


def _analyze(text: bytes, dialect: Dialect, deep: bool, shape: bytes | None) -> Script:
    if len(text) > MAX_SQL_BYTES:
        return guess(text, oversize(len(text)))
    try:
        return _read(text, dialect, deep, shape)
    except TooLargeError as excess:
        problem = Problem(True, str(excess))
    except UnreadableError as error:
        problem = Problem(False, error.args[0], error.args[1])
    except (LookupError, TypeError, ValueError, AttributeError):
        # Fail closed on a tree whose form the classifier does not expect.
        problem = Problem(False, "the statement has a form that pgguard cannot judge")
    return guess(text, problem)


def _read(text: bytes, dialect: Dialect, deep: bool, shape: bytes | None) -> Script:
    if shape is None:
        decoded = _decode(text, dialect.encoding)
        utf8 = decoded.encode()
    else:
        decoded, utf8 = text.decode(), text
    if not dialect.standard_strings:
        _refuse_backslashes(utf8)
    trees, ends = _parse(decoded, utf8, dialect.version, deep)
    if not trees:
        return _without_statements(utf8)
    if len(trees) > MAX_STATEMENTS:
        raise TooLargeError(f"the text holds more than {MAX_STATEMENTS:,} statements")
    if len(trees) == 1:
        redacted = None if shape is None else redact_shape(shape)
        statement = _statement(trees[0], utf8, dialect.version, redacted)
        _check_names(len(statement.tables) + len(statement.functions))
        return Script((statement,))
    statements = _statements(trees, utf8, [*ends, len(utf8)], dialect.version)
    return Script(statements, (*_client_offsets(ends, utf8, text), len(text)))


def _parse(decoded: str, utf8: bytes, version: int, deep: bool) -> tuple[list[Node], list[int]]:
    """The trees, and the byte after the semicolon of each but the last."""
    spelled = thin(utf8) if len(utf8) > LONG_TEXT else utf8
    respelling = respell(spelled, version)
    if respelling is not None:
        spelled = respelling.text
    text = decoded if spelled is utf8 else spelled.decode()
    try:
        trees = parse(text, deep)
    except UnreadableError as error:
        if spelled is utf8:
            raise
        reason, position = error.args
        offset = len(text[: position - 1].encode())
        if respelling is not None:
            offset = respelling.original(offset)
        raise UnreadableError(reason, len(utf8[:offset].decode()) + 1) from None
    if len(trees) <= 1:
        return trees, []
    semicolons: list[int] = [tree.get("stmt_location", 0) + tree["stmt_len"] for tree in trees[:-1]]
    if respelling is not None:
        semicolons = [respelling.original(each) for each in semicolons]
    return trees, [each + 1 for each in semicolons]


def _decode(text: bytes, encoding: str) -> str:
    if 0 in text:
        raise UnreadableError("the text contains a zero byte", 0)
    if text.startswith(BOM_UTF8):
        raise UnreadableError("the text starts with a byte order mark, which Postgres rejects", 1)
    try:
        return text.decode(codec(encoding))
    except UnicodeDecodeError as error:
        if codec(encoding) == "ascii":
            reason = f"only ASCII text can be read in the client encoding {encoding}"
        else:
            reason = f"byte {error.start + 1} is not valid in the client encoding {encoding}"
        raise UnreadableError(reason, 0) from None


def _refuse_backslashes(utf8: bytes) -> None:
    """The parser reads strings the standard way, which differs only at a backslash."""
    if b"\\" not in utf8:
        return
    for kind, start, end in lexer.tokens(utf8):
        if kind == lexer.STRING and utf8.find(b"\\", start, end) >= 0:
            raise UnreadableError(
                "a string holds a backslash while standard_conforming_strings is off;"
                " write it as E'...'",
                len(utf8[:start].decode()) + 1,
            )


def _without_statements(utf8: bytes) -> Script:
    keyed = with_key_comments(_NO_STATEMENT, utf8)
    if not (keyed.key or keyed.key_problem):
        return Script(())
    return Script((with_key(keyed, "", "", "the key comment has no statement to go with"),))


def _statement(tree: Node, piece: bytes, version: int, redacted: str | None = None) -> Statement:
    statement = classify(tree["stmt"], redacted or lexer.redact(piece), version)
    statement = with_key_comments(statement, piece)
    if statement.body is not None:
        body = replace(statement.body, origin=lexer.fingerprint(piece))
        return replace(statement, body=body)
    if statement.command == "DO" and _FORGETS_PREPARED.search(piece):
        # It can make a name stand for other SQL, so none is trusted afterwards.
        return replace(statement, naming=Naming.DEALLOCATE_ALL)
    return statement


def _statements(
    trees: list[Node], utf8: bytes, ends: list[int], version: int
) -> tuple[Statement, ...]:
    """Equal statements become one object, which keeps the pickle small."""
    statements: list[Statement] = []
    distinct: dict[Statement, Statement] = {}
    start = names = 0
    for tree, end in zip(trees, ends, strict=True):
        statement = _statement(tree, utf8[start:end], version)
        start = end
        shared = distinct.setdefault(statement, statement)
        statements.append(shared)
        if shared is statement:
            names += len(statement.tables) + len(statement.functions)
            _check_names(names)
            if len(distinct) > MAX_DISTINCT_STATEMENTS:
                raise TooLargeError(
                    f"the text holds more than {MAX_DISTINCT_STATEMENTS:,} statements"
                    " that differ in more than their constants"
                )
    return tuple(statements)


def _check_names(count: int) -> None:
    if count > MAX_NAMES:
        raise TooLargeError(f"the text names more than {MAX_NAMES:,} tables and functions")


def _client_offsets(ends: list[int], utf8: bytes, text: bytes) -> list[int]:
    """Each end follows a semicolon, and no readable encoding has that byte inside a character."""
    if utf8 == text:
        return ends
    offsets: list[int] = []
    start = offset = 0
    for end in ends:
        for _ in range(utf8.count(b";", start, end)):
            offset = text.index(b";", offset) + 1
        offsets.append(offset)
        start = end
    return offsets
