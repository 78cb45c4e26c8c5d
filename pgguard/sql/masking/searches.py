"""Turns `=` and `IN` on a column of `mask_lookup` into a search for the real values."""

from collections.abc import Iterator
from typing import Any

from pgguard.sql.masking.references import Job, resolve
from pgguard.sql.masking.scopes import Scope, Value
from pgguard.sql.masking.text import CONDITIONS, Part, Span
from pgguard.sql.parser import Node, unwrap, words


def rewrite_search(job: Job, test: Node, scope: Scope) -> bool:
    """False if the A_Expr is no such search. It must stand where NULL and false are alike."""
    kind = test["kind"]
    if words(test["name"]) != ["="] or kind not in ("AEXPR_OP", "AEXPR_IN", "AEXPR_OP_ANY"):
        return False
    left, right = test.get("lexpr", {}), test["rexpr"]
    is_reversed = kind == "AEXPR_OP" and "ColumnRef" in right
    subject, sought = (right, left) if is_reversed else (left, right)
    if "ColumnRef" not in subject or not _is_constant(sought):
        return False
    value = resolve(job, subject["ColumnRef"], scope)
    if not isinstance(value, Value) or value.relation is None or value.column is None:
        return False
    relation, column = value.relation, value.column
    if column.mask is None or not column.mask.searchable or not scope.reaches(relation):
        return False

    text = job.text
    operator = text.at(test["location"])
    if text.word(operator) not in (b"=", b"in"):  # OPERATOR(=)
        return False
    before = text.balanced(text.at(min(_locations(left))), operator)
    if is_reversed:
        after = text.balanced(operator + 1, text.past_name(text.at(min(_locations(right)))))
    else:
        after = text.span(operator + 1, text.until(operator + 1, CONDITIONS))
    # The NULL gives an untyped constant or parameter the column's type, as `=` would.
    array: list[Part]
    if kind == "AEXPR_OP_ANY":
        operand = text.span(operator + 2, text.past_brackets(operator + 2))
        array = ["COALESCE(", operand, f", CAST(NULL AS {column.type}[]))"]
    else:
        operand = Span(after.start + 1, after.end - 1) if kind == "AEXPR_IN" else after
        array = [f"ARRAY[CAST(NULL AS {column.type}), ", before if is_reversed else operand, "]"]
    text.replace(Span(before.start, after.end), *relation.search(column, array))
    return True


def _is_constant(wrapped: Node) -> bool:
    node_type, node = unwrap(wrapped)
    if node_type == "TypeCast":
        return _is_constant(node["arg"])
    if node_type in ("List", "A_ArrayExpr"):
        return all(map(_is_constant, node.get("items") or node.get("elements", [])))
    return node_type in ("A_Const", "ParamRef")


def _locations(node: Any) -> Iterator[int]:
    if isinstance(node, dict):
        if node.get("location", -1) >= 0:
            yield node["location"]
        node = list(node.values())
    if isinstance(node, list):
        for each in node:
            yield from _locations(each)
