"""The facts of statements that define temporary objects."""

import re
from collections.abc import Callable, Iterator
from typing import Final

from pgguard.sql import lexer
from pgguard.sql.contents import DML, Contents
from pgguard.sql.facts import Statement, Temporary
from pgguard.sql.limits import TooLargeError
from pgguard.sql.parser import Node, UnreadableError, options, parse, qualified, unwrap, words
from pgguard.sql.statement_types import object_type

TEMPORARY_SCHEMA: Final = "pg_temp"
MAX_BODY_STATEMENTS: Final = 100
MAX_BODY_BYTES: Final = 1024 * 1024

Classify = Callable[[Node, str, int], Statement]

# The fields that lead from each statement to the relation that it creates.
_CREATED: Final = {
    "CreateStmt": ("relation",),
    "CreateSeqStmt": ("sequence",),
    "CreateTableAsStmt": ("into", "rel"),
    "SelectStmt": ("intoClause", "rel"),
    "ViewStmt": ("view",),
}
_ROUTINES: Final = ("FUNCTION", "PROCEDURE", "ROUTINE")
# All of PL/pgSQL that is read: blocks and handlers round plain statements, with no variables.
_BLOCK_WORDS: Final = re.compile(
    rb"\s*(?:(?:begin|exception|when\s+\w+(?:\s+or\s+\w+)*\s+then)\s+)*", re.IGNORECASE
)
_RUNS_NOTHING: Final = re.compile(
    rb"end|null|return|get\s+(?:stacked\s+)?diagnostics\s[\w\s=,:]+", re.IGNORECASE
)
_EVALUATES: Final = re.compile(rb"\A(?:perform|return)\b", re.IGNORECASE)
_INTO_VARIABLE: Final = re.compile(rb"(?<=\s)into\s+\w+\Z", re.IGNORECASE)


def describe_temporary(
    node_type: str, node: Node, version: int, classify: Classify
) -> Temporary | None:
    if node_type == "CreateFunctionStmt" and _is_temporary(node["funcname"]):
        return Temporary(body=_read_body(node, version, classify))
    if node_type == "DropStmt" and object_type(node) in _ROUTINES:
        names = [each["ObjectWithArgs"]["objname"] for each in node["objects"]]
        return Temporary() if all(_is_temporary(name) for name in names) else None
    fields = _CREATED.get(node_type)
    if fields is None or "inhRelations" in node:
        return None
    created = node
    for field in fields:
        created = created.get(field, {})
    if created.get("relpersistence") != "t" and created.get("schemaname") != TEMPORARY_SCHEMA:
        return None
    rest = Contents({node_type: {k: v for k, v in node.items() if k != fields[0]}}, version)
    return Temporary(created["relname"], rest.tables(), rest.targets())


def _is_temporary(name: list[Node]) -> bool:
    return qualified(words(name)).schema == TEMPORARY_SCHEMA


def _read_body(function: Node, version: int, classify: Classify) -> tuple[Statement, ...] | None:
    """Only a body that is a straight run of queries and DML."""
    chosen = options(function.get("options", []))
    language = chosen.get("language")
    if language not in ("sql", "plpgsql") or "as" not in chosen or "set" in chosen:
        return None
    (source,) = [
        e["DefElem"]["arg"] for e in function["options"] if e["DefElem"]["defname"] == "as"
    ]
    body = words(source["List"]["items"])[0].encode()
    # Where a string with that ends depends on standard_conforming_strings at the time of the call.
    if len(body) > MAX_BODY_BYTES or b"\\'" in body:
        return None
    statements: list[Statement] = []
    try:
        for piece in _pieces(body):
            for tree in parse((_as_sql(piece) if language == "plpgsql" else piece).decode(), False):
                node_type = unwrap(tree["stmt"])[0]
                is_query = node_type == "SelectStmt" or node_type in DML
                if not is_query or len(statements) == MAX_BODY_STATEMENTS:
                    return None
                statements.append(classify(tree["stmt"], "", version))
    except (UnreadableError, TooLargeError, RecursionError):
        return None
    return tuple(statements)


def _pieces(source: bytes) -> Iterator[bytes]:
    """What stands between semicolons, without its comments."""
    parts: list[bytes] = []
    position = 0
    for kind, start, end in [*lexer.tokens(source), (0, len(source), len(source))]:
        *ended, rest = source[position:start].split(b";")
        for last in ended:
            yield b"".join([*parts, last])
            parts = []
        is_comment = kind in (lexer.LINE_COMMENT, lexer.BLOCK_COMMENT)
        parts += [rest, b" " if is_comment else source[start:end]]
        position = end
    yield b"".join(parts)


def _as_sql(piece: bytes) -> bytes:
    opening = _BLOCK_WORDS.match(piece)
    text = piece[opening.end() if opening else 0 :].rstrip()
    if _RUNS_NOTHING.fullmatch(text):
        return b""
    return _INTO_VARIABLE.sub(b"", _EVALUATES.sub(b"SELECT", text))
