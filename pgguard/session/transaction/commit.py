"""The gate that every commit passes: the client's own, and a wrapper's."""

from collections.abc import Generator

from pgguard.policy.decide.block import Phase, Wrapper, Writing
from pgguard.policy.decide.refusal import Refusal
from pgguard.session.context import Context
from pgguard.session.flow import Aborted, Steps
from pgguard.session.guards.preview import Preview, nothing_to_show
from pgguard.session.server.own import Own
from pgguard.session.server.waiting import settle
from pgguard.session.transaction import abort, runner
from pgguard.session.transaction.in_flight import running


def clear_for_commit(s: Context) -> Steps:
    """Returns only if a COMMIT may be sent, right behind the guards' last statements."""
    block = s.block
    is_mere_read = block.wrapper is Wrapper.READ_ONLY and block.writing is Writing.NONE
    if not is_mere_read or s.rules.read_only or s.transaction.work is not None:
        if s.transaction.work is None:
            yield from runner.begin_guards(s, None)
        yield from runner.run(s, lambda guard: guard.before_commit())
    # pgguard or the client may yet stop what is running, and then nothing of it may last.
    if _could_last(s) and running(s):
        yield from settle(s)
    if s.request.cancelled:
        yield from abort.honour_cancel(s)
    if s.request.failure is not None:
        yield from settle(s)
        raise Aborted


def rehearse(s: Context) -> Generator[None, None, Refusal]:
    """The answer to a preview, which goes up to the gate and never through it."""
    block = s.block
    if block.phase is Phase.FAILED or block.phase is Phase.FENCED:
        return nothing_to_show(True)
    if block.wrapper is Wrapper.READ_ONLY or s.transaction.attempt.statement_count == 0:
        return nothing_to_show(False)
    work = s.transaction.work or (yield from runner.begin_guards(s, None))
    preview = Preview(work)
    work.add_guard(preview)
    refusal = yield from runner.rehearse_commit(s)
    yield from settle(s)
    return preview.answer(refusal)


def _could_last(s: Context) -> bool:
    block = s.block
    if block.writing is Writing.NONE and block.wrapper is not Wrapper.NONE and s.rules.pins:
        if not (s.rules.guards_all or s.rules.interrupts):
            return False  # a read that is wrapped only for its pins, and would else go bare
    if block.made_lasting_setting or block.writing is not Writing.NONE:
        return s.rules.interrupts or block.wrapper is not Wrapper.READ_ONLY
    return block.wrapper is not Wrapper.READ_ONLY


def commit_wrapper(s: Context) -> Steps:
    """Leaves the COMMIT in flight. If what it follows has failed, it rolls back instead."""
    yield from clear_for_commit(s)
    s.server.send_own(Own(b"COMMIT", shows_notices=True))
    s.block.wrap(Wrapper.NONE)
