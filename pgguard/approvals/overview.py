"""What a request does to each table, in the order in which a person should read it."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from pgguard.approvals.marking import Difference, differences
from pgguard.approvals.samples import ColumnSummary, Group, Sample
from pgguard.evidence.headlines import Effect

RARE_ONE_IN: Final = 20
MAX_PARTS: Final = 3  # of one JSON value, in a summary
MAX_VALUE: Final = 60


class Line(NamedTuple):
    """Some rows in which one column changes alike."""

    table: str
    action: str
    column: str
    rows: int
    of: int
    words: str  # what becomes of it, unless the example says it all
    example: list[Difference]
    key: str  # of the example's row


@dataclass(frozen=True)
class Part:
    """One action in one table."""

    action: str
    rows: int
    table: str
    sample: Sample | None
    lines: list[Line]


@dataclass(frozen=True)
class Overview:
    rare: list[Line]  # the rarest first
    parts: list[Part]  # the worst first


def overview(effects: list[Effect], samples: list[Sample]) -> Overview:
    by_table = {sample.table: sample for sample in samples}
    rare: list[tuple[tuple[bool, bool, float], Line]] = []
    parts = []
    for action, rows, table in effects:
        sample, lines = by_table.get(table), []
        for column in sample.summary if sample else []:
            if column.action != action:
                continue
            for group in column.groups:
                line = _line(table, column, group)
                if _is_rare(column, group):
                    rare.append(((action != "update", group.kind != "far", _share(line)), line))
                elif action == "update" or (group.kind, group.detail) != ("value", None):
                    lines.append(line)
            if rest := max(column.rows - sum(group.rows for group in column.groups), 0):
                words = "changes in other ways" if action == "update" else "has other values"
                lines.append(Line(table, action, column.column, rest, column.of, words, [], ""))
        parts.append(Part(action, rows, table, sample, lines))
    return Overview([line for _, line in sorted(rare, key=lambda each: each[0])], parts)


def _share(line: Line) -> float:
    return line.rows / max(line.of, 1)


def _is_rare(column: ColumnSummary, group: Group) -> bool:
    """One in twenty, or a lone row among five, where most of the others go one way."""
    is_few = group.rows * RARE_ONE_IN <= column.of or (group.rows == 1 and column.of >= 5)
    usual = max(column.of - column.rows, *(each.rows for each in column.groups))
    return group.kind == "far" or (is_few and usual >= 4 * group.rows)


def _line(table: str, column: ColumnSummary, group: Group) -> Line:
    key = ", ".join(f"{name} {value}" for name, value in (group.key or {}).items())
    line = Line(table, column.action, column.column, group.rows, column.of, "", [], key)
    if column.action != "update":
        return line._replace(words=_held(group), key=key * _is_rare(column, group))
    example = differences(group.before, group.after, group.inside)
    count = group.inside.count if group.inside else 1
    words = _changed(group) if group.rows > 1 else ""
    if count > MAX_PARTS:
        words = f"{words or 'changes'} ({count:,} places in this row)"
    return line._replace(words=words, example=example[:MAX_PARTS])


def _held(group: Group) -> str:
    if group.kind == "value":
        return f"is {_quoted(group.detail)}"
    return f"is {_range(group.low, group.high)}" if group.low else "has other values"


def _changed(group: Group) -> str:
    if group.kind == "value":
        is_long = len(group.detail or "") > MAX_VALUE
        return "gets one value" if is_long else f"becomes {_quoted(group.detail)}"
    if group.kind == "gain":
        amount = group.detail or ""
        return f"{'falls' if amount.startswith('-') else 'rises'} by {amount.removeprefix('-')}"
    if group.kind == "suffix":
        return f"gains {_quoted(group.detail)} at its end"
    if group.kind in ("parts", "paths"):
        return "changes alike" if group.kind == "parts" else "changes in the same places"
    if group.low is None:
        return "gets various values"
    verb = {"up": "rises", "down": "falls"}.get(group.kind)
    low, high = group.low_ratio, group.high_ratio
    if verb and low is not None and high is not None and not group.low.startswith("-"):
        ends = sorted(abs(ratio - 1) for ratio in (low, high))
        if ends[1] >= 0.01:
            verb += " by " + _range(*(f"{end:,.0%}" for end in ends))
    return f"{verb + ', and ' if verb else ''}becomes {_range(group.low, group.high)}"


def _range(low: str | None, high: str | None) -> str:
    return f"{low}" if low == high else f"{low} to {high}"


def _quoted(value: str | None) -> str:
    if value is None:
        return "NULL"
    return f"'{value[:MAX_VALUE]}{'…' * (len(value) > MAX_VALUE)}'"
