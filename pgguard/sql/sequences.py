"""The calls of setval() in a statement or in the body of a routine."""

import re
from typing import Final

from pgguard.sql.facts import Setval
from pgguard.sql.parser import Node, constant, words

SETVAL: Final = "setval"

_OWNED_BY: Final = "pg_get_serial_sequence"
_CALL: Final = re.compile(
    rf"""\b{SETVAL}"?\s*\(\s*
    (?:(?:(?:pg_catalog\.)?{_OWNED_BY}\s*\(\s*'([\w".]+)'\s*,[^()]*\)|'([\w".]+)'(?:::\w+)?)\s*,
    \s*(?:(-?\d+)\s*[,)])?)?""",
    re.IGNORECASE | re.VERBOSE,
)


def setval_call(arguments: list[Node]) -> Setval:
    if len(arguments) < 2:
        return Setval("", "")
    target = _uncast(arguments[0])
    if "FuncCall" in target and words(target["FuncCall"]["funcname"])[-1] == _OWNED_BY:
        target = _uncast(target["FuncCall"].get("args", [{}])[0])
    name, value = constant(target) or "", constant(_uncast(arguments[1])) or ""
    return Setval("" if name.isdigit() else name, value if value.lstrip("-").isdigit() else "")


def setvals_in(body: str) -> tuple[Setval, ...]:
    calls = [Setval(table or sequence, value) for table, sequence, value in _CALL.findall(body)]
    return tuple(dict.fromkeys(calls))


def _uncast(value: Node) -> Node:
    inner: Node = value["TypeCast"]["arg"] if "TypeCast" in value else value
    return inner
