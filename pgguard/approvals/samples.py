"""A trial's rows and their summary by column. An agent can store any JSON, so all is checked."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Final, Literal, TypeVar

import msgspec

from pgguard.approvals.marking import Count, Inside

ACTIONS: Final = ("delete", "update", "insert")

Shape = TypeVar("Shape")
Ratio = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]


class Group(msgspec.Struct):
    """Cells that changed alike, and the first of them. journal_summary.sql explains the kinds."""

    kind: Literal["far", "gain", "suffix", "parts", "value", "up", "down", "paths", "other"]
    rows: Count
    key: dict[str, str | None] | None = None
    before: str | None = None
    after: str | None = None
    inside: Inside | None = None
    detail: str | None = None
    low: str | None = None
    high: str | None = None
    low_ratio: Ratio | None = None
    high_ratio: Ratio | None = None


class ColumnSummary(msgspec.Struct):
    action: Literal["delete", "update", "insert"]
    column: str
    rows: Count  # in which it changes
    of: Count  # the rows that have this action
    groups: list[Group]  # the largest first; small and large ones are kept, and not those between


@dataclass(frozen=True)
class Sample:
    """Rows of one table, each with a `before`, an `after` or both, and JSON's changes `inside`."""

    table: str
    columns: list[str]
    key: list[str]
    rows: list[dict[str, Any]]
    withheld: bool  # it has more columns, which the agent or this approver may not read
    summary: list[ColumnSummary] = field(default_factory=list)

    @classmethod
    def of(cls, table: dict[str, Any]) -> "Sample":
        """From an item of `calls.SAMPLE`."""
        columns = [name for name in table["columns"] if name not in table["hidden"]]
        rows = sorted(map(_row, filter(None, table["rows"])), key=_harm)
        summary = [_checked(each, ColumnSummary) for each in table.get("summary", [])]
        hides = bool(table["hidden"])
        return cls(table["table"], columns, table["key"], rows, hides, list(filter(None, summary)))

    def rows_with(self, action: str) -> list[dict[str, Any]]:
        return [row for row in self.rows if action_of(row) == action]


def action_of(row: dict[str, Any]) -> str:
    return "insert" if "before" not in row else "update" if "after" in row else "delete"


def _harm(row: dict[str, Any]) -> int:
    return ACTIONS.index(action_of(row))


def _row(stored: dict[str, Any]) -> dict[str, Any]:
    row = {side: stored[side] for side in ("before", "after") if stored.get(side) is not None}
    if inside := _checked(stored.get("inside"), dict[str, Inside]):
        row["inside"] = inside
    return row


def _checked(value: object, shape: type[Shape]) -> Shape | None:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError:
        return None
