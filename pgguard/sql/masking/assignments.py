"""SET: a masked column may only be given its own mask, and that assignment is taken out."""

from pgguard.sql.masking import references
from pgguard.sql.masking.queries import STORED, Queries
from pgguard.sql.masking.relations import Relation
from pgguard.sql.masking.scopes import Hidden, Scope, Value
from pgguard.sql.masking.tables import Column, Style, literal, quote
from pgguard.sql.masking.text import CLAUSES, Part, Span, Text
from pgguard.sql.parser import Node

_ASSIGNED = "assigned anything but the row's own mask"


def rewrite_assignments(
    queries: Queries, clause: list[Node], relation: Relation | None, scope: Scope
) -> None:
    targets = [each["ResTarget"] for each in clause]
    columns = {each.name: each for each in relation.table.columns} if relation else {}
    text = queries.job.text
    tests: list[Part] = []
    kept: list[Node] = []
    for target in targets:
        value = target["val"]
        column = columns.get(target["name"])
        queries.job.needs_fresh_tables |= column is None
        if relation is None or column is None or column.mask is None:
            if value.get("MultiAssignRef", {}).get("colno", 1) == 1:  # all share one source
                queries.forbid(value, scope, STORED)
                kept.append(target)
            if relation is not None and column is not None and column.obstacle:
                raise Hidden(relation.table, column).refuse(_ASSIGNED, target["location"])
            continue
        refusal = Hidden(relation.table, column).refuse(_ASSIGNED, target["location"])
        is_knowable = column.mask.function or column.mask.style is not Style.NULL
        if column.obstacle or not _is_simple(target):
            raise refusal
        if _is_itself(queries, value, relation, column, scope):
            tests.append(" AND true")
        elif is_knowable:
            queries.forbid(value, scope, STORED)
            tests += _test(relation, column, _value_of(text, target))
        else:
            raise refusal
    if tests and relation is not None:
        _replace_list(text, targets, kept, relation, ["CASE WHEN true", *tests, " THEN "])


def _is_simple(target: Node) -> bool:
    value = target["val"]
    return not ("indirection" in target or "MultiAssignRef" in value or "SetToDefault" in value)


def _is_itself(
    queries: Queries, value: Node, relation: Relation, column: Column, scope: Scope
) -> bool:
    found = "ColumnRef" in value and references.resolve(queries.job, value["ColumnRef"], scope)
    return isinstance(found, Value) and found.relation is relation and found.column is column


def _test(relation: Relation, column: Column, value: Span) -> list[Part]:
    """It raises an error in any row whose mask is not the value."""
    assert column.mask is not None
    # Where the mask is NULL, a NULL would look like an erasure that had worked.
    is_null = column.mask.style is Style.NULL
    own = relation.call(column, relation.reads_latest) if is_null else relation.value(column)
    given: list[Part] = ["CAST(", value, f" AS {column.type})"]
    if is_null:
        given = ["CASE WHEN num_nonnulls(", *given, ") = 1 THEN text 'given' END"]
    label = literal(f"{relation.table}.{column.name}")
    return [f" AND {relation.helper('require_own_mask')}(", *given, f", {own}, {label})"]


def _extent(text: Text, target: Node) -> Span:
    first = text.at(target["location"]) - ("MultiAssignRef" in target["val"])
    return text.span(first, text.until(first, CLAUSES))


def _value_of(text: Text, target: Node) -> Span:
    first = text.at(target["location"]) + 2
    return text.span(first, text.until(first, CLAUSES))


def _replace_list(
    text: Text, targets: list[Node], kept: list[Node], relation: Relation, tests: list[Part]
) -> None:
    """The tests ride on another column, so that they run for just the rows that are updated."""
    table = relation.table
    assigned = {each["name"] for each in targets}
    spare = [each.name for each in table.columns if each.spare and each.name not in assigned]
    parts: list[Part]
    if spare:
        name = min(spare, key=lambda each: each not in table.key)
        parts = [f" {quote(name)} = ", *tests, f"{relation.column(name)} END"]
    elif carrier := next(filter(_is_simple, kept), None):
        kept = [each for each in kept if each is not carrier]
        name, value = carrier["name"], _value_of(text, carrier)
        parts = [f" {quote(name)} = ", *tests, value, f" ELSE {relation.column(name)} END"]
    else:
        masked = next(each for each in table.columns if each.mask and each.name in assigned)
        raise Hidden(table, masked).refuse("assigned here; leave it out of SET")
    for each in kept:
        parts += [", ", _extent(text, each)]
    last = [each for each in targets if each["val"].get("MultiAssignRef", {}).get("colno", 1) == 1]
    text.replace(Span(_extent(text, targets[0]).start, _extent(text, last[-1]).end), *parts, " ")
