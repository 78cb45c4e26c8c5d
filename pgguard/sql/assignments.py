"""Finds the constants and parameters that an INSERT or UPDATE stores in a column as they are."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from pgguard.sql import lexer
from pgguard.sql.parser import Node, UnreadableError, parse, unwrap

MAX_SEARCHED_BYTES: Final = 256 * 1024  # the event loop waits
_PARAMETER: Final = re.compile(rb"\$(\d{1,9})")
_WORD: Final = re.compile(rb"(?:true|false|null)\b", re.IGNORECASE)
_SIGN: Final = re.compile(rb"-\s*")
_LITERALS: Final = (lexer.STRING, lexer.ESCAPE_STRING, lexer.DOLLAR_STRING, lexer.NUMBER)


class Assigned(NamedTuple):
    """Each with its column, as table.column."""

    constants: list[tuple[int, int, str]]  # from one byte to another, in order
    parameters: dict[int, str]  # by n of $n; only those that have no other use


def assigned(text: bytes, is_wanted: Callable[[str], bool]) -> Assigned:
    """What cannot be located for certain is left out."""
    constants = []
    columns: dict[int, str] = {}
    uses: Counter[int] = Counter()
    for column, value in _assignments(text):
        if not is_wanted(column):
            continue
        while "TypeCast" in value:
            value = value["TypeCast"]["arg"]
        node_type, node = unwrap(value)
        if node_type == "ParamRef":
            columns[node.get("number", 0)] = column
            uses[node.get("number", 0)] += 1
        elif node_type == "A_Const" and (end := _constant_end(text, node.get("location", -1))):
            constants.append((node["location"], end, column))
    if columns:
        uses.subtract(map(int, _PARAMETER.findall(text)))
    return Assigned(sorted(constants), {n: column for n, column in columns.items() if not uses[n]})


def _assignments(text: bytes) -> Iterator[tuple[str, Node]]:
    try:
        trees = parse(text.decode(), False) if len(text) <= MAX_SEARCHED_BYTES else []
    except (UnreadableError, RecursionError):
        return
    node_type, node = unwrap(trees[0]["stmt"] if len(trees) == 1 else {})
    pairs: list[tuple[Node, Node]] = []
    if node_type == "InsertStmt":
        rows = node.get("selectStmt", {}).get("SelectStmt", {}).get("valuesLists", [])
        for row in rows:
            pairs += zip(node.get("cols", []), row["List"]["items"], strict=False)
        sets = node.get("onConflictClause", {}).get("targetList", [])
    elif node_type == "UpdateStmt":
        sets = node["targetList"]
    else:
        return
    pairs += [(target, _value_of(target["ResTarget"]["val"])) for target in sets]
    for target, value in pairs:
        if "indirection" not in target["ResTarget"]:
            yield f"{node['relation']['relname']}.{target['ResTarget']['name']}", value


def _value_of(value: Node) -> Node:
    """In SET (a, b) = (1, 2), each column holds the whole row."""
    several = value.get("MultiAssignRef")
    if several is None:
        return value
    row: list[Node] = several["source"].get("RowExpr", {}).get("args", [])
    return row[several["colno"] - 1] if len(row) == several["ncolumns"] else {}


def _constant_end(text: bytes, start: int) -> int:
    if start < 0:
        return 0
    if word := _WORD.match(text, start):
        return word.end()
    if sign := _SIGN.match(text, start):
        start = sign.end()
    kind, found, end = next(lexer.tokens(text, start), (0, 0, 0))
    return end if kind in _LITERALS and found == start else 0
