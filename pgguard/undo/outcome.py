"""Reads the answer of pgguard.undo() into a `Result`, and gives each conflict a step that works."""

import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime
from typing import Any, Final

from pgguard.undo.choosing import Held, pattern_for
from pgguard.undo.model import Conflict, LaterWork, Left, Result, Step, TablePlan, Work

MENDS: Final = {
    "changed": "set the row back by hand",
    "key_taken": "change or delete the row that has taken the value",
    "dependants": "delete the dependent rows, or point them elsewhere",
    "constraint": "change the data or the constraint that refuses it",
}
SKIP: Final = "leave it with --skip-conflicts"


def enter(result: Result, answer: dict[str, Any], pending: list[Held]) -> None:
    by_id = {held.work.id: held.work for held in pending}
    for step in answer["steps"]:
        work = by_id[step["id"]]
        result.steps.append(Step(work, _plans(step["tally"])))
        result.left += _left(work, step["tally"])
        result.conflicts += [_conflict(each, work.receipt_id) for each in step["conflicts"]]
        result.conflict_count += step["conflict_count"]
    for each in answer["sequences"]:
        step = f"Run GRANT SELECT, UPDATE ON SEQUENCE {each['table']} TO {each['role']}."
        result.conflicts.append(Conflict("sequence", each["table"], each["problem"], step=step))
        result.conflict_count += 1
    result.triggers = answer["triggers"]


def left_whole(work: Work, reason: str) -> list[Left]:
    return [
        Left(work.receipt_id, t.table, reason, t.inserted + t.updated + t.deleted, [])
        for t in work.tables
    ]


def _plans(tally: list[dict[str, Any]]) -> list[TablePlan]:
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    columns: dict[str, dict[str, None]] = defaultdict(dict)
    for each in tally:
        if each["fate"] is None:
            rows[each["table"]][each["action"]] += each["rows"]
            columns[each["table"]] |= dict.fromkeys(each["columns"])
    return [
        TablePlan(table, n["restore"], n["revert"], n["remove"], list(columns[table]))
        for table, n in rows.items()
    ]


def _left(work: Work, tally: list[dict[str, Any]]) -> list[Left]:
    rows: Counter[tuple[str, str]] = Counter()
    kept: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for each in tally:
        if reason := each["fate"] or (each["kept"] and "keep"):
            rows[each["table"], reason] += each["rows"]
            kept[each["table"], reason] |= dict.fromkeys(each["kept"] if reason == "keep" else [])
    return [Left(work.receipt_id, *key, count, list(kept[key])) for key, count in rows.items()]


def _conflict(found: dict[str, Any], receipt_id: str) -> Conflict:
    table, columns, later = found.get("table"), found.get("columns", []), found.get("later")
    problem = found["problem"]
    if found["kind"] == "changed":
        problem = f"{', '.join(columns)} {problem}"
    if found.get("among", 0) > 1:
        problem = f"among {found['among']:,} rows that go together, {problem}"
    conflict = Conflict(
        found["kind"],
        table,
        problem,
        key=dict(found["key"]) if found.get("key") else None,
        columns=columns,
        now=dict(found["now"]) if found.get("now") else None,
        later=LaterWork(**later | {"at": datetime.fromisoformat(later["at"])}) if later else None,
        trigger=found.get("trigger"),
        keep=[pattern_for(table or "", name) for name in columns if found.get("can_keep")],
        receipt_id=receipt_id,
    )
    return replace(conflict, step=_step(conflict))


def _step(conflict: Conflict) -> str:
    if conflict.kind == "trigger" and not conflict.trigger:
        return "Undo again when pg_repack has finished."
    ways = []
    if conflict.later:
        ways.append(f"undo {conflict.later.receipt_id} first")
    elif conflict.kind in MENDS:
        ways.append(MENDS[conflict.kind])
    elif conflict.kind == "gone":
        ways.append("put the missing row back")
    if conflict.keep:
        flags = " ".join(f"--keep {shlex.quote(each)}" for each in conflict.keep)
        ways.append(f"leave the column{'s' * (len(conflict.keep) > 1)} with {flags}")
    if conflict.trigger:
        name = shlex.quote(conflict.trigger)
        ways.append(f"add --despite {name} if you have checked that it does not matter here")
    text = ", or ".join([*ways, SKIP])
    return f"{text[0].upper()}{text[1:]}."
