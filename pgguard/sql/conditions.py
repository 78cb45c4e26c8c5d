"""Whether a WHERE clause picks rows at all."""

from typing import Any, Final

from pgguard.sql.parser import Node, constant

_ROW_REFERENCES: Final = frozenset(("ColumnRef", "CurrentOfExpr"))
_VARIABLES: Final = _ROW_REFERENCES | {"ParamRef"}
# Past this depth of AND, OR and NOT, a condition is only searched for a column.
_LOGIC_DEPTH: Final = 8


def is_constant(condition: Node | None, depth: int = 0) -> bool:
    """Whether a condition is missing, names no column, or is decided by a constant arm of an OR."""
    if condition is None:
        return True
    logic = condition.get("BoolExpr")
    if logic is None or depth == _LOGIC_DEPTH or logic["boolop"] == "NOT_EXPR":
        return not _holds(condition, _ROW_REFERENCES)
    arms: list[Node] = logic["args"]
    if logic["boolop"] == "OR_EXPR" and any(_may_be_always_true(arm) for arm in arms):
        return True
    return all(is_constant(arm, depth + 1) for arm in arms)


def _may_be_always_true(arm: Node) -> bool:
    is_false = "boolval" in arm.get("A_Const", {}) and constant(arm) == "false"
    return not is_false and not _holds(arm, _VARIABLES)


def _holds(tree: Node, node_types: frozenset[str]) -> bool:
    pending: list[Any] = [tree]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if not node_types.isdisjoint(value):
                return True
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)
    return False
