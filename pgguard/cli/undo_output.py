"""What `pgguard undo` prints for people."""

from collections.abc import Iterator
from datetime import datetime
from typing import Final

from pgguard.undo.model import Conflict, Left, Result, State, Step

MAX_SHOWN: Final = 20
REASONS: Final = {
    "conflict": "in conflict",
    "linked": "tied to rows that are left, by a key or a trigger",
    "keep": "by --keep",
    "table": "outside --table",
    "until": "after --until",
}


def lines(result: Result) -> Iterator[str]:
    for work in result.already_undone[:MAX_SHOWN]:
        yield f"{work.receipt_id} was already undone, by {work.undone_by}."
    for step in result.steps[:MAX_SHOWN]:
        yield from _step_lines(step)
    if len(result.steps) > MAX_SHOWN:
        yield f"... and {len(result.steps) - MAX_SHOWN:,} earlier transactions, which --json lists."
    if result.triggers:
        yield f"Triggers that are off during the undo: {', '.join(result.triggers)}."
    if result.conflicts:
        yield ""
        yield from _conflict_lines(result)
    if result.left:
        yield ""
        yield "Left as it is, for a later undo:"
        yield from map(_left_line, result.left[:MAX_SHOWN])
        yield from _more(len(result.left))
    yield from _ending(result)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _ending(result: Result) -> Iterator[str]:
    steps = [step for step in result.steps if step.tables]
    rows = sum(t.restore + t.revert + t.remove for step in steps for t in step.tables)
    total = f"{count(rows, 'row')} in {count(len(steps), 'transaction')}"
    if result.state is State.CONFLICT:
        yield "Nothing was changed."
    elif result.state is State.READY:
        rest = "and leave the rest" if result.left else "with no conflict"
        yield f"This would undo {total}, {rest}. Nothing was changed: add --yes to do it."
    elif result.receipt:
        partly = ", so the work is partly undone" if result.left else ""
        yield f"Undid {total}{partly}. The undo's own receipt is {result.receipt['id']}."
    elif result.steps or result.left:
        yield "There is nothing to do: no row would change. Nothing was marked as undone."
    elif not result.already_undone:
        yield "The journal holds no such work, so there is nothing to undo."


def _step_lines(step: Step) -> Iterator[str]:
    work = step.work
    earlier = ", ".join(work.partly_undone_by)
    partly = f", partly undone by {earlier}" if earlier else ""
    yield f"{work.receipt_id}, by {work.role} at {_time(work.at)}{partly}"
    width = max([len(each.table) for each in step.tables], default=0)
    for each in step.tables:
        columns = f" ({', '.join(each.columns)})" if each.columns else ""
        actions = [
            each.restore and f"restore {count(each.restore, 'deleted row')}",
            each.revert and f"revert {count(each.revert, 'updated row')}{columns}",
            each.remove and f"remove {count(each.remove, 'inserted row')}",
        ]
        yield f"  {each.table:{width}}  {', '.join([action for action in actions if action])}"
    if not step.tables:
        yield "  no row to change"


def _conflict_lines(result: Result) -> Iterator[str]:
    conflicts = count(result.conflict_count, "conflict")
    is_stopped = result.state is State.CONFLICT
    if is_stopped:
        yield f"{conflicts} in {result.steps[-1].work.receipt_id}:"
    else:
        yield f"{conflicts} skipped:"
    shown = result.conflicts[:MAX_SHOWN]
    for conflict, following in zip(shown, [*shown[1:], None], strict=True):
        yield from _one_conflict(conflict)
        if is_stopped and (following is None or following.step != conflict.step):
            yield f"    {conflict.step}"
    yield from _more(result.conflict_count)


def _one_conflict(conflict: Conflict) -> Iterator[str]:
    yield f"  {conflict}"
    if conflict.now:
        values = [f"{name} = {'NULL' if v is None else v}" for name, v in conflict.now.items()]
        yield f"    Now: {', '.join(values)}"
    if later := conflict.later:
        yield f"    Later work: {later.receipt_id}, by {later.role} at {_time(later.at)}"


def _left_line(left: Left) -> str:
    columns = f"{', '.join(left.columns)} of " if left.columns else ""
    rows = f"{columns}{count(left.rows, 'row')}"
    return f"  {left.receipt_id}  {left.table}  {rows}, {REASONS[left.reason]}"


def _more(total: int) -> Iterator[str]:
    if total > MAX_SHOWN:
        yield f"  ... and {total - MAX_SHOWN:,} more"


def _time(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
