"""The gate that every commit passes: the client's own, and a wrapper's."""

from collections.abc import Generator

from pgguard.policy.decide.block import Phase, Wrapper, Writing
from pgguard.policy.decide.refusal import Refusal
from pgguard.session.commit.preview import nothing_to_show
from pgguard.session.context import Context
from pgguard.session.guards.modes import SET_READ_ONLY
from pgguard.session.guards.work import Refused
from pgguard.session.state.flow import Aborted, Steps
from pgguard.session.state.internal import InternalQuery
from pgguard.session.transaction import abort, principal, runner
from pgguard.session.transaction.in_flight import running
from pgguard.session.transaction.waiting import settle


def clear_for_commit(s: Context) -> Steps:
    """Returns only if a COMMIT may be sent, right behind the guards' last statements."""
    block = s.block
    if s.rules.pins_principal and block.writing is not Writing.NONE:
        principal.pin(s)  # even a plain statement may have shed it, in a trigger or a view
    is_mere_read = block.wrapper is Wrapper.READ_ONLY and block.writing is Writing.NONE
    if not is_mere_read or s.rules.read_only or s.transaction.guards is not None:
        guards = s.transaction.guards or (yield from runner.begin_guards(s, None))
        commit = s.transaction.start_commit(guards)
        yield from runner.run(s, commit.run())
        if guards.work.may_hold_cursor and s.rules.guards_all and not commit.gathered.is_read_only:
            _forbid_further_writes(s)
    # pgguard or the client may yet stop what is running, and then nothing of it may last.
    if _could_last(s) and running(s):
        yield from settle(s)
    if s.request.cancelled:
        yield from abort.honour_cancel(s)
    if s.request.failure is not None:
        yield from settle(s)
        raise Aborted


def _forbid_further_writes(s: Context) -> None:
    """A cursor WITH HOLD runs during COMMIT. The end of a savepoint would lift READ ONLY again."""
    names = [savepoint.name for savepoint in s.transaction.savepoints]
    for name in names:
        if name == names[0]:
            s.server.send_internal(InternalQuery(s.dialect.encode(f"RELEASE {_quoted(name)}")))
    s.server.send_internal(InternalQuery(SET_READ_ONLY))
    s.transaction.end_read_only()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def rehearse(s: Context) -> Generator[None, None, Refusal]:
    """The answer to a preview, which goes up to the gate and never through it."""
    block = s.block
    if block.phase is Phase.FAILED or block.phase is Phase.FENCED:
        return nothing_to_show(True)
    if block.wrapper is Wrapper.READ_ONLY or s.transaction.attempt.statement_count == 0:
        return nothing_to_show(False)
    guards = s.transaction.guards or (yield from runner.begin_guards(s, None))
    preview = s.transaction.start_preview(guards)
    refusal = None
    try:
        yield from runner.play(s, preview.run())
    except Refused as refused:
        refusal = refused.refusal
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
    s.server.send_internal(InternalQuery(b"COMMIT", shows_notices=True))
    s.block.wrap(Wrapper.NONE)
