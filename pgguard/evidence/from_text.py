"""An estimate of the evidence from the statements alone, for explain, replay and observe mode."""

import re
from collections.abc import Callable, Sequence
from typing import Final

from pgguard.evidence.definitions import Tagged, counts_of, large_objects
from pgguard.evidence.model import Evidence, Loss, Precision, TableEffect
from pgguard.sql.facts import Kind, Name, Statement

_THIRD_PERSON: Final = re.compile(r"(^| and )(\w+)s\b")
_ERASE_LARGE_OBJECTS: Final = ("lo_unlink", "lo_truncate", "lo_truncate64")
CREATES: Final = ("CREATE TABLE", "SELECT INTO", "CREATE MATERIALIZED VIEW")


def estimate(runs: list[Tagged], is_exempt: Callable[[Statement], bool]) -> Evidence:
    """`runs` are one transaction's statements, in order."""
    created: set[Name] = set()
    temporary: set[Name] = set()
    by_table: dict[Name, list[Tagged]] = {}
    losses: list[Loss] = []
    for statement, rows in runs:
        if statement.command.startswith(CREATES):
            (created if statement.temporary is None else temporary).update(statement.targets)
        lasting = [n for n in statement.targets if n not in temporary and n.schema != "pg_temp"]
        for place, name in enumerate(lasting):
            by_table.setdefault(name, []).append((statement, 0 if place and rows > 0 else rows))
        if not statement.targets or not created.issuperset(lasting):
            losses += _losses_in(statement, rows, is_exempt(statement))
    tables = [_effect(name, by_table[name], name in created) for name in by_table]
    evidence = Evidence(tables, losses)
    _note_unrecorded(evidence, [statement for statement, _ in runs], temporary)
    return evidence


def _note_unrecorded(evidence: Evidence, statements: list[Statement], temporary: set[Name]) -> None:
    """Every table is taken to be watched."""
    evidence.journal_rows = max(1, evidence.rows())
    for each in statements:
        is_lasting = each.temporary is None and not (each.targets and temporary >= {*each.targets})
        if each.defines and is_lasting and not each.truncates:
            evidence.unrecorded = evidence.unrecorded or f"it ran {each.command}"
        if any(function.name in _ERASE_LARGE_OBJECTS for function in each.functions):
            evidence.large_objects = large_objects()
            evidence.large_objects.statement = each


def sharing_rows(statements: Sequence[Statement], known: list[Tagged], total: int) -> list[Tagged]:
    """Where only the `total` of the tags was kept, what is left of it goes to one of the writes."""
    listed = {id(statement) for statement, _ in known}
    runs: list[Tagged] = [
        (each, -1 if total else 0) for each in statements if id(each) not in listed
    ]
    left = total - sum([max(rows, 0) for _, rows in known])
    writes = [each for each, _ in known + runs if each.targets and each.kind is Kind.WRITE]
    if left > 0 and writes:
        runs.append((min(writes, key=lambda each: each.command in ("INSERT", "COPY")), left))
    return known + runs


def _effect(name: Name, runs: list[Tagged], is_new: bool) -> TableEffect:
    table = TableEffect(0, str(name), counts_of(runs), Precision.REPORTED)
    table.family = frozenset([name])
    table.is_new = is_new
    table.is_watched = True
    table.statement = max(runs, key=lambda run: run[1])[0]
    table.emptied = not is_new and any(statement.truncates for statement, _ in runs)
    # With no tag to go by, a statement is taken to change what it names.
    is_uncounted = any(rows < 0 and statement.kind is Kind.WRITE for statement, rows in runs)
    table.is_redefined = is_uncounted or any(statement.defines for statement, _ in runs)
    return table


def _losses_in(statement: Statement, rows: int, is_exempt: bool) -> list[Loss]:
    losses = []
    if statement.destroys:
        loss = Loss(_THIRD_PERSON.sub(r"\1\2", statement.destroys), 0, statement.truncates)
        loss.is_doubtful = (
            loss.words.startswith("change the type") and " and drop" not in loss.words
        )
        losses.append(loss)
    for sweep in statement.sweeps if rows else ():
        if sweep.verb != "truncate" and not (is_exempt and sweep.verb == "update"):
            losses.append(Loss(f"{sweep.verb} every row of {sweep.table}"))
    if statement.missing_where and rows and not statement.sweeps and statement.kind is Kind.WRITE:
        losses.append(Loss("change every row of a table"))  # an audit log says no more
    for loss in losses:
        loss.statement = statement
    return losses
