"""INSERT: real values may go into masked columns, and the server checks that none is a mask."""

from collections.abc import Iterable
from typing import Final

from pgguard.sql.masking.references import Job, is_star
from pgguard.sql.masking.relations import Relation
from pgguard.sql.masking.scopes import UNKNOWN, Hidden, Value
from pgguard.sql.masking.tables import Column, literal
from pgguard.sql.masking.text import CLAUSES, Part, Span, Text
from pgguard.sql.parser import Node

_VALUES: Final = frozenset((b"values",))
_AFTER_SOURCE: Final = frozenset((b"on", b"returning"))


def columns_to_check(job: Job, relation: Relation, listed: list[Node]) -> dict[int, Column]:
    """By their positions in a row of the source."""
    by_name = {each.name: each for each in relation.table.columns}
    targets = [each["ResTarget"] for each in listed]
    names = [each["name"] for each in targets] or list(by_name)
    job.needs_fresh_tables |= not listed or not by_name.keys() >= set(names)
    checked = {}
    for index, name in enumerate(names):
        column = by_name.get(name)
        if column is not None and column.mask is not None and column.mask.fixed:
            if column.obstacle or (targets and "indirection" in targets[index]):
                raise Hidden(relation.table, column).refuse("inserted in parts")
            checked[index] = column
    return checked


def check_merged(
    text: Text, relation: Relation, columns: dict[int, Column], listed: list[Node]
) -> None:
    """The INSERT of a MERGE, which only its column list locates."""
    if not listed:
        column = next(iter(columns.values()))
        raise Hidden(relation.table, column).refuse("inserted by MERGE without a column list")
    opening = text.at(listed[0]["ResTarget"]["location"]) - 1
    _check_rows(text, relation, columns, text.until(opening, _VALUES) + 1)


def _check_rows(text: Text, relation: Relation, columns: dict[int, Column], opening: int) -> None:
    """Each row of a VALUES list, from the parenthesis that opens the first."""
    while True:
        _check_items(text, relation, columns, list(text.listed(opening)))
        opening = text.past_brackets(opening) + 1
        if text.word(opening - 1) != b",":
            return


def check_source(
    text: Text, insert: Node, relation: Relation, columns: dict[int, Column], values: list[Value]
) -> None:
    source = insert["selectStmt"]["SelectStmt"]
    first = _start_of_source(text, insert)
    targets = [each["ResTarget"] for each in source.get("targetList", [])]
    if "valuesLists" in source and text.word(keyword := text.until(first, _VALUES)) == b"values":
        _check_rows(text, relation, columns, keyword + 1)
    elif targets and not (source.keys() & {"groupClause", "distinctClause"} or _expands(targets)):
        # In place, because an untyped constant takes its column's type only at the top.
        _check_items(text, relation, columns, [_expression(text, each) for each in targets])
    else:
        count = len(insert.get("cols", [])) or len(values)
        if UNKNOWN in values and "cols" not in insert:
            column = next(iter(columns.values()))
            raise Hidden(relation.table, column).refuse("inserted from * without a column list")
        names = [f"c{index}" for index in range(count)]
        parts: list[Part] = []
        for index, name in enumerate(names):
            parts.append(", " if index else " SELECT ")
            parts += _checked(relation, columns[index], name) if index in columns else [name]
        if UNKNOWN not in values and len(values) != count:
            return  # Postgres rejects it
        span = text.span(first, _end_of_source(text, first))
        text.replace(span, *parts, " FROM (", span, f") pgguard_rows ({', '.join(names)}) ")


def _expands(targets: Iterable[Node]) -> bool:
    return any(
        "A_Indirection" in each["val"] or is_star(each["val"].get("ColumnRef", {"fields": [{}]}))
        for each in targets
    )


def _check_items(
    text: Text, relation: Relation, columns: dict[int, Column], spans: list[Span]
) -> None:
    for index, span in enumerate(spans):
        spelling = text.utf8[span.start : span.end].strip(b"() \t\r\n").lower()
        if spelling.endswith(b"*") and index <= max(columns):
            raise Hidden(relation.table, columns[max(columns)]).refuse("inserted from * in VALUES")
        if index in columns and spelling not in (b"default", b"null"):
            text.replace(span, *_checked(relation, columns[index], span))


def _checked(relation: Relation, column: Column, value: Part) -> list[Part]:
    assert column.mask is not None
    label = literal(f"{relation.table}.{column.name}")
    rest = f" AS {column.type}), {literal(column.mask.fixed)}, {label}) "
    return [f" {relation.helper('require_no_mask')}(CAST(", value, rest]


def _expression(text: Text, target: Node) -> Span:
    first = text.at(target["location"])
    past = text.until(first, CLAUSES)
    if "name" in target:
        past -= 2 if text.word(past - 2) == b"as" else 1
    return text.span(first, past)


def _start_of_source(text: Text, insert: Node) -> int:
    index = text.past_name(text.at(insert["relation"]["location"]))
    if "alias" in insert["relation"]:
        index += 2
    if "cols" in insert:
        index = text.past_brackets(index)
    return index + 3 if text.word(index) == b"overriding" else index


def _end_of_source(text: Text, index: int) -> int:
    index = text.until(index, _AFTER_SOURCE)
    while text.word(index) == b"on" and text.word(index + 1) != b"conflict":
        index = text.until(index + 1, _AFTER_SOURCE)
    return index
