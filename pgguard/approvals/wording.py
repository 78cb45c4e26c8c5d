"""What the console and the command line both tell an approver about a request."""

import re
from typing import Final, NamedTuple

from pgguard.approvals.requests import MAX_UP_TO, Request
from pgguard.evidence.headlines import amount

MAX_NAMES: Final = 20
_ROWS: Final = re.compile(r"[0-9]+|[0-9]{1,3}([, _\u00a0\u202f])[0-9]{3}(\1[0-9]{3})*")


class LossLine(NamedTuple):
    what: str
    amount: str  # empty, like `fate`, for a request from before losses were counted
    fate: str
    is_lost: bool


def row_limit(text: str) -> int:
    """A number of rows as a person writes it, such as "2,000"."""
    digits = re.sub("[^0-9]", "", text)
    if not _ROWS.fullmatch(text.strip()) or len(digits) > 20 or not 1 <= int(digits) <= MAX_UP_TO:
        raise ValueError("the limit must be a whole number of rows, such as 2,000")
    return int(digits)


def losses(request: Request) -> list[LossLine]:
    """What cannot be brought back comes first."""
    lines = []
    for each in request.losses:
        back_by = each.get("back_by")
        fate = f"It cannot be brought back, because {each.get('why_not')}."
        if back_by:
            fate = f"pgguard {back_by} can bring it back."
        lines.append(LossLine(each["what"], amount([each]), fate, not back_by))
    counted = {line.what for line in lines}
    lines += [LossLine(what, "", "", False) for what in request.destroyed if what not in counted]
    return sorted(lines, key=lambda line: not line.is_lost)


def next_step(request: Request) -> str:
    """What an approval sets off."""
    if request.why_not_replayable:
        return (
            "the agent must run its job again. Its statements cannot be replayed, because"
            f" {request.why_not_replayable}."
        )
    if request.applier == "pgguard":
        return f"pgguard runs this work within seconds, as {request.login}."
    return "nothing runs until the agent sends this work again."


def coverage(request: Request) -> list[str]:
    """What an approval is bound to, and what may differ from the trial."""
    if request.batches_up_to:
        return [
            "The same statements may run again and again, with any values, until"
            f" {request.batches_up_to:,} rows in all. {request.batch_rows:,} have committed."
        ]
    if request.up_to:
        return [f"Any rows may change, up to {request.up_to:,} for each table and action shown."]
    counted = [name for name in request.unbound if name in request.changes]
    hidden = [name for name in request.unbound if name not in request.changes]
    lines = ["The work can commit once, with these statements, and destroy only what is listed."]
    if len(counted) < len(request.changes):
        scope = "In the other tables it" if counted else "It"
        if request.any_values:
            bound = [f"{scope} may write any values, in the trial's rows and columns."]
        else:
            bound = [
                f"{scope} is bound to the trial's rows and values. Fewer rows are fine.",
                "A number may differ if it changes by the same amount, and a time if it has moved"
                " with the clock.",
            ]
    else:
        bound = []
    if counted:
        lines.append(f"Rows are not bound in {_names(counted)}: as many other rows may change.")
    lines += bound
    if hidden:
        lines.append(f"The agent cannot read {_names(hidden)}, so those values are not bound.")
    if request.may_differ:
        lines.append(
            f"These are generated or ignored, and may differ: {_names(request.may_differ)}."
        )
    return lines


def caveat(request: Request) -> str:
    """The part of `coverage` that a person must not miss."""
    counted = [name for name in request.unbound if name in request.changes]
    return f"Only the number of rows is bound in {_names(counted, 3)}." if counted else ""


def _names(names: list[str], most: int = MAX_NAMES) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
