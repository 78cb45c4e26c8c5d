"""A restore from start to end, in one transaction, over a connection in autocommit.

    work = history.find(connection, receipt_id)
    if status(connection, work).has_copies:
        shown = plan(connection, work)
        done = apply(connection, work)

Each raises `UndoError`, of which `RestoreError` is a kind, and has then changed nothing.
"""

from contextlib import suppress

import msgspec

from pgguard.restore.model import RestoreError, Result, State, Status, Step
from pgguard.restore.owners import Owners
from pgguard.restore.rebuilding import Rebuilding
from pgguard.undo import history
from pgguard.undo.model import Connection, Work


class _Rehearsed(Exception):
    """Rolls the transaction back."""


def status(connection: Connection, work: Work) -> Status:
    with history.transaction(connection):
        return _status(connection, work)


def plan(connection: Connection, work: Work) -> Result:
    """What `apply` would do. It does it and rolls back, so it meets every obstacle and lock."""
    result = Result(work.receipt_id)
    with suppress(_Rehearsed), history.transaction(connection):
        _restore(connection, work, result)
        raise _Rehearsed
    return result


def apply(connection: Connection, work: Work) -> Result:
    result = Result(work.receipt_id)
    with history.transaction(connection):
        _restore(connection, work, result)
    if result.state is State.READY:
        result.state = State.RESTORED
    return result


def _status(connection: Connection, work: Work) -> Status:
    [found] = connection.execute("SELECT * FROM pgguard.restore_status(%s)", [work.id])
    return Status(*found)


def _restore(connection: Connection, work: Work, result: Result) -> None:
    owners = Owners(connection)
    owners.query("SELECT pgguard.restore_hold(%s)", work.id)
    found = _status(connection, work)
    if found.restored_at is not None:
        result.state = State.ALREADY_RESTORED
        result.restored_by, result.restored_at = found.restored_by, found.restored_at
        return
    if not found.has_copies:
        raise _nothing_kept(work)
    [(kept,)] = owners.query("SELECT pgguard.restore_begin(%s)::text", work.id)
    steps = msgspec.json.decode(kept, type=list[Step])
    if all(copy.why_lost for step in steps for copy in step.copies if copy.kind != "p"):
        reasons = [f"{c.name}: {c.why_lost}" for step in steps for c in step.copies if c.why_lost]
        if reasons:
            raise RestoreError("not_restorable", f"{work.receipt_id} has no copy of {reasons[0]}")
    for step in steps:
        Rebuilding(owners, step, result).run()
    owners.finish()
    for loss in _losses(work):
        if loss.get("back_by") is None:
            why_not = str(loss.get("why_not"))
            if not any(each.endswith(why_not) for each in result.left_out):
                result.left_out.append(f"what was lost to '{loss.get('what')}': {why_not}")


def _losses(work: Work) -> list[dict[str, object]]:
    """The role can have written its receipt itself."""
    losses = work.receipt.get("losses") if isinstance(work.receipt, dict) else None
    return [each for each in losses if isinstance(each, dict)] if isinstance(losses, list) else []


def _nothing_kept(work: Work) -> RestoreError:
    name, losses = work.receipt_id, _losses(work)
    if any(loss.get("back_by") == "restore" for loss in losses):
        return RestoreError("pruned", f"the copies of {name} have been pruned with the journal")
    if work.why_not is None:
        return RestoreError(
            "not_restorable",
            f"{name} only changed rows, so there is nothing to restore. To take it back, run:"
            f" pgguard undo {name}",
        )
    if lost := [loss for loss in losses if loss.get("back_by") is None]:
        what, why_not = lost[0].get("what"), lost[0].get("why_not")
        return RestoreError("not_restorable", f"{name} kept nothing for '{what}': {why_not}")
    return RestoreError("not_restorable", f"{name} dropped, truncated and retyped no data")
