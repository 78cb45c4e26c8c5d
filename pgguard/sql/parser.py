"""Postgres's own parser, and helpers to read its tree.

The tree is JSON. A field of a general type wraps its node in the type's name, as in
{"RangeVar": {...}}, and a field of one fixed type does not. Zero, false and empty are left out.
"""

import sys
from typing import Any, Final

import msgspec
from pglast.parser import ParseError, parse_sql_json

from pgguard.sql.facts import Name
from pgguard.sql.hints import hint_for
from pgguard.sql.limits import MAX_DEPTH, too_deep

Node = dict[str, Any]

_DECODE: Final = msgspec.json.Decoder().decode
_DETAIL_LENGTH: Final = 200
_PARSER_OVERFLOWS: Final = ("stack depth limit exceeded", "memory exhausted")
_FALSE: Final = frozenset(("false", "off", "0"))


class UnreadableError(Exception):
    """The text cannot be read with certainty. Its arguments are the reason and the position."""


def parse(text: str, deep: bool) -> list[Node]:
    """The text's statements. Unless `deep`, one past Python's usual stack is a RecursionError."""
    try:
        document: str = parse_sql_json(text)
    except ParseError as error:
        message, index = error.args
        if message.startswith(_PARSER_OVERFLOWS):
            raise too_deep() from None
        position = len(text) if index is None else index
        hint = hint_for(message, text[position : position + 2])
        reason = message[:_DETAIL_LENGTH] + (f". {hint}" if hint else "")
        raise UnreadableError(reason, position + 1) from None
    try:
        tree = _DECODE(document)
    except RecursionError:
        if not deep:
            raise
        tree = _decode_deep(document)
    statements: list[Node] = tree.get("stmts", [])
    return statements


def _decode_deep(document: str) -> Any:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + 2 * MAX_DEPTH)  # the decoder counts a level for each list too
    try:
        return _DECODE(document)
    except RecursionError:
        raise too_deep() from None
    finally:
        sys.setrecursionlimit(usual)


def unwrap(wrapped: Node) -> tuple[str, Node]:
    """A wrapped node's type and fields."""
    for node_type, node in wrapped.items():
        return node_type, node
    return "", {}


def words(strings: list[Node]) -> list[str]:
    """The parts of a dotted name."""
    return [part["String"].get("sval", "") for part in strings if "String" in part]


def qualified(parts: list[str]) -> Name:
    return Name(parts[-2] if len(parts) > 1 else "", parts[-1])


def relation_name(relation: Node) -> Name:
    return Name(relation.get("schemaname", ""), relation["relname"])


def constant(wrapped: Node) -> str | None:
    """A constant as text; None for NULL and for anything that is not a bare constant."""
    node_type, node = unwrap(wrapped)
    if node_type == "TypeName":  # how some option lists hold a bare word
        return ".".join(words(node["names"]))
    if node_type == "A_Const":
        for field, scalar in (("sval", "String"), ("ival", "Integer"), ("boolval", "Boolean")):
            if field in node:
                return constant({scalar: node[field]})
    if node_type == "String":
        return str(node.get("sval", ""))
    if node_type == "Integer":
        return str(node.get("ival", 0))
    if node_type == "Boolean":
        return "true" if node.get("boolval") else "false"
    return None


def options(elements: list[Node]) -> dict[str, str]:
    """An option list by name, in lower case. As in Postgres, the last mention of a name wins."""
    found: dict[str, str] = {}
    for element in elements:
        option = element["DefElem"]
        found[option["defname"]] = (constant(option.get("arg", {})) or "true").lower()
    return found


def is_on(elements: list[Node], name: str, default: bool = False) -> bool:
    """The value of a Boolean option."""
    value = options(elements).get(name)
    return default if value is None else value not in _FALSE
