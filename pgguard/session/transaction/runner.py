"""Runs one hook of every guard side by side, so that their statements share round trips."""

from collections.abc import Callable, Generator

from pgguard.policy.decide.refusal import Refusal
from pgguard.session.context import Context
from pgguard.session.flow import Steps
from pgguard.session.guards.base import LAST, SEALING, Guard, Refused, Rounds, Work
from pgguard.session.guards.preview import Preview
from pgguard.session.server.waiting import drain, settle
from pgguard.session.transaction import abort
from pgguard.session.transaction.failure import Failure
from pgguard.sql.facts import Statement

Hook = Callable[[Guard], Rounds | None]


def begin_guards(s: Context, first: Statement | None) -> Generator[None, None, Work]:
    transaction = s.transaction
    work = Work(
        s.rules, s.block, transaction.attempt, s.dialect, s.settings, s.server, s.clock,
        transaction.memory,
    )  # fmt: skip
    transaction.start_work(work)
    work.summon_guards(s.rules.guards)
    # One after another, since one guard's query would come too early for another's SET TRANSACTION.
    for each in work.guards:
        yield from _run(s, [each], lambda guard: guard.at_begin(first))
    return work


def run(s: Context, hook: Hook) -> Steps:
    return _run(s, s.transaction.guards(), hook)


def rehearse_commit(s: Context) -> Generator[None, None, Refusal | None]:
    """What a commit would meet. Nothing is sealed, and no guard acts on its refusal."""
    refused = yield from _play(s, s.transaction.guards(), lambda each: each.before_commit(), False)
    return None if refused is None else refused.refusal


def _run(s: Context, guards: list[Guard], hook: Hook) -> Steps:
    refused = yield from _play(s, guards, hook, True)
    if refused is not None:
        yield from abort.refuse(s, refused.refusal, None, refused.afterwards)


def _play(
    s: Context, guards: list[Guard], hook: Hook, seals: bool
) -> Generator[None, None, Refused | None]:
    last: list[Rounds] = []
    sealing: list[Rounds] = []
    try:
        going = [rounds for guard in guards if (rounds := hook(guard)) is not None]
        while going or last or (seals and sealing):
            going = going or [(last or sealing).pop(0)]
            if _play_round(s, going, last, sealing):
                yield from settle(s)
    except Refused as refused:
        return refused.with_traceback(None)
    return None


def _play_round(s: Context, going: list[Rounds], last: list[Rounds], sealing: list[Rounds]) -> bool:
    """Sends each guard's next statements. True if any of them needs the answers."""
    waits = False
    for rounds in going.copy():
        batch = next(rounds, None)
        if batch is None or batch is LAST or batch is SEALING:
            going.remove(rounds)
            if batch is not None:
                (last if batch is LAST else sealing).append(rounds)
            continue
        waits = waits or not batch
        for own in batch:
            s.server.send_own(own)
            waits = waits or own.awaited
    return waits


def follow_up(s: Context, failure: Failure) -> Steps:
    """After the rollback, let a guard explain its statement's error, or act on its refusal."""
    try:
        for batch in failure.afterwards or _explain(s.transaction.guards(), failure):
            for own in batch:
                s.server.send_own(own)
            s.server.send_sync()
            yield from drain(s)
    except Refused as refused:
        work = s.transaction.work
        preview = None if work is None else work.find(Preview)
        failure.refuse(refused.refusal if preview is None else preview.answer(refused.refusal))


def _explain(guards: list[Guard], failure: Failure) -> Rounds:
    own, error = failure.own, failure.error
    if own is not None and error is not None and failure.refusal is None:
        for guard in guards:
            yield from guard.on_error(own, error) or ()
