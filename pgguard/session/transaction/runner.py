"""Runs one hook of every guard side by side, so that their statements share round trips."""

from collections.abc import Callable, Generator

from pgguard.session.context import Context
from pgguard.session.flow import Steps
from pgguard.session.guards.base import LAST, Guard, Refused, Rounds, Work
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


def _run(s: Context, guards: list[Guard], hook: Hook) -> Steps:
    last: list[Rounds] = []
    try:
        going = [rounds for guard in guards if (rounds := hook(guard)) is not None]
        while going or last:
            going = going or [last.pop(0)]
            if _play_round(s, going, last):
                yield from settle(s)
        return
    except Refused as refused:
        refusal, afterwards = refused.refusal, refused.afterwards
    yield from abort.refuse(s, refusal, None, afterwards)


def _play_round(s: Context, going: list[Rounds], last: list[Rounds]) -> bool:
    """Sends each guard's next statements. True if any of them needs the answers."""
    waits = False
    for rounds in going.copy():
        batch = next(rounds, None)
        if batch is None or batch is LAST:
            going.remove(rounds)
            if batch is LAST:
                last.append(rounds)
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
        failure.refuse(refused.refusal)


def _explain(guards: list[Guard], failure: Failure) -> Rounds:
    own, error = failure.own, failure.error
    if own is not None and error is not None and failure.refusal is None:
        for guard in guards:
            yield from guard.on_error(own, error) or ()
