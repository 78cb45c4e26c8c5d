"""Opens and ends the transactions of pgguard's own that the client does not see."""

from pgguard.policy.decide.block import Phase, Wrapper
from pgguard.session.context import Context
from pgguard.session.record.attempt import Outcome
from pgguard.session.state.flow import Steps
from pgguard.session.state.internal import InternalQuery
from pgguard.session.transaction.commit import commit_wrapper
from pgguard.session.transaction.lifecycle import Then, end_transaction
from pgguard.session.transaction.recovery import roll_back
from pgguard.session.transaction.waiting import settle


def set_wrapper(s: Context, wanted: Wrapper) -> Steps:
    block = s.block
    if block.wrapper is wanted:
        return
    if block.wrapper is Wrapper.READ_ONLY:
        yield from _end_read_only(s)
    if wanted is Wrapper.READ_ONLY:
        is_open = block.wrapper is Wrapper.READ_WRITE
        s.server.send_internal(
            InternalQuery(b"SET TRANSACTION READ ONLY" if is_open else b"BEGIN READ ONLY")
        )
        s.request.set_sandboxed(True)
    elif wanted is Wrapper.READ_WRITE:
        s.server.send_internal(InternalQuery(b"BEGIN"))
    block.wrap(wanted)


def _end_read_only(s: Context) -> Steps:
    if s.block.phase is Phase.FENCED:
        yield from settle(s)
        yield from roll_back(s)
        end_transaction(s, Outcome.ROLLED_BACK, Then.UNCHANGED)
    else:
        yield from commit_wrapper(s)
        yield from settle(s)
        end_transaction(s, Outcome.COMMITTED, Then.IDLE)
    s.request.set_sandboxed(False)
