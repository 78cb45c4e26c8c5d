"""What happens between a statement's arrival and its being sent, in either protocol."""

from collections.abc import Generator
from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.standing import (
    Phase,
    Wrapper,
    commits,
    could_write,
    ends_transaction,
    is_write,
)
from pgguard.policy.decide.verdicts import judge, wrapper_for
from pgguard.session import checks, keys, progress
from pgguard.session.commit import certify, commit_wrapper
from pgguard.session.names import MAX_NAMES
from pgguard.session.record.attempt import Outcome
from pgguard.session.recovery import RELEASE_GUARD, SET_GUARD, roll_back
from pgguard.session.state import State, Steps
from pgguard.session.upstream import send_own, settle
from pgguard.sql.facts import Control, Kind, Name, Naming, Script, Statement
from pgguard.sql.reader import MAX_SQL_BYTES, too_large
from pgguard.wire import errors, tags

MAX_SAVEPOINTS: Final = 100_000
# What Postgres would have said, had a wrapper not been open.
_NO_TRANSACTION: Final = errors.warning(b"25P01", b"there is no transaction in progress")
_OUTCOME: Final = Name("pgguard", "outcome")


def read_sql(s: State, text: bytes) -> Script | None:
    """The facts, or None when `await_sql` must fetch them."""
    size = len(text) + s.inbox.remaining
    if size > MAX_SQL_BYTES or s.inbox.remaining:
        return too_large(text, size)
    return s.services.reader.read(text, s.dialect)


def await_sql(s: State, text: bytes) -> Generator[None, None, Script]:
    s.unread = text
    while (script := s.analysed) is None:
        yield
    s.analysed = None
    return script


def verdict(s: State, statement: Statement) -> Refusal | None:
    return limits_verdict(s, statement) or judge(s.rules, s.standing, statement)


def limits_verdict(s: State, statement: Statement) -> Refusal | None:
    """The refusals that depend on what the agent and the session have used up."""
    control = statement.control
    if control is Control.SAVEPOINT and len(s.savepoints) >= MAX_SAVEPOINTS:
        return wording.too_many("savepoints", MAX_SAVEPOINTS, "RELEASE each one after its use.")
    if statement.naming is Naming.PREPARE and s.statements.is_full():
        return too_many_names()
    if not s.rules.budgeted or control is Control.ROLLBACK or statement.shows:
        return None
    # Work that is under way may finish, unless each of its reads is an attempt of its own.
    starts_attempt = s.attempt.statement_count == 0 and not commits(statement)
    if starts_attempt or (s.rules.guards_reads and statement.kind is Kind.READ):
        return s.agent.budget.refusal(s.now)
    return None


def too_many_names() -> Refusal:
    remedy = "Close or DEALLOCATE those that are no longer needed, or reconnect."
    return wording.too_many("prepared statements or portals", MAX_NAMES, remedy)


def set_wrapper(s: State, wanted: Wrapper) -> Steps:
    standing = s.standing
    fenced = standing.phase is Phase.FENCED
    if standing.wrapper is wanted:
        return
    if standing.wrapper is Wrapper.READ_ONLY:
        if fenced:
            yield from settle(s)
            yield from roll_back(s)
            progress.end_attempt(s, Outcome.ROLLED_BACK)
        else:
            yield from commit_wrapper(s)
            yield from settle(s)
            progress.end_attempt(s, Outcome.COMMITTED)
            standing.end()
        s.request.sandboxed = False
    if wanted is Wrapper.READ_ONLY:
        is_open = standing.wrapper is Wrapper.READ_WRITE
        send_own(s, b"SET TRANSACTION READ ONLY" if is_open else b"BEGIN READ ONLY")
        s.request.sandboxed = True
    elif wanted is Wrapper.READ_WRITE:
        send_own(s, b"BEGIN")
    standing.wrapper = wanted


def _is_writable_block(s: State) -> bool:
    return s.standing.phase is Phase.OPEN or s.standing.wrapper is Wrapper.READ_WRITE


def _runs_a_query(statement: Statement) -> bool:
    """SAVEPOINT counts, because modes and baselines must not be set inside one."""
    if statement.control is Control.NONE:
        return not statement.inert
    return statement.control is Control.SAVEPOINT


def pin_modes(s: State, statement: Statement) -> Steps:
    """Set the modes that the profile demands, while the transaction still allows it."""
    rules = s.rules
    if (rules.read_only or rules.repeatable) and _is_writable_block(s) and _runs_a_query(statement):
        evidence = s.evidence()
        # outcome() needs a fresh snapshot, so it works only at READ COMMITTED.
        if not evidence.modes_pinned and (rules.read_only or _OUTCOME not in statement.functions):
            evidence.modes_pinned = True
            if rules.read_only:
                send_own(s, b"SET TRANSACTION READ ONLY")
            else:
                yield from checks.pin_isolation(s)


def guard_read(s: State, statement: Statement) -> None:
    """Under savepoint recovery, a lone plain read gets a savepoint of its own."""
    request = s.request
    if request.crowded:
        if request.guarded:
            request.guarded = False
            send_own(s, RELEASE_GUARD)
    elif not request.guarded and s.standing.phase is Phase.OPEN:
        if statement.kind is Kind.READ and statement.plain:
            request.guarded = True
            send_own(s, SET_GUARD)


def approach(s: State, statement: Statement, split: bool) -> Steps:
    """Put the server in the transaction that the statement must be planned and run in."""
    yield from set_wrapper(s, wrapper_for(s.rules, s.standing, statement, split))
    yield from pin_modes(s, statement)
    if s.rules.surveys and _is_writable_block(s) and _runs_a_query(statement):
        if s.evidence().baseline is None:
            yield from checks.take_baseline(s)
    if s.standing.phase is Phase.FENCED and statement.kind is Kind.READ:
        s.fence_status = tags.IN_TRANSACTION
        s.fence_held = (
            s.fence_held or not statement.plain or statement.command.startswith("DECLARE")
        )


def prepare(s: State, statement: Statement, fingerprint: bytes, split: bool) -> Steps:
    """Everything that must reach the server just ahead of a statement that is allowed to run."""
    yield from approach(s, statement, split)
    standing = s.standing
    if ends_transaction(statement):
        wrapped = standing.wrapper is not Wrapper.NONE
        if wrapped:
            yield from settle(s)
            s.to_client.append(_NO_TRANSACTION)
        if commits(statement) and (wrapped or standing.phase is Phase.OPEN):
            yield from certify(s)
    elif not _is_writable_block(s):
        return
    elif statement.control is Control.SAVEPOINT:
        if s.rules.surveys:
            yield from checks.take_survey(s)
    elif could_write(statement):
        yield from _prepare_write(s, statement, fingerprint)


def _prepare_write(s: State, statement: Statement, fingerprint: bytes) -> Steps:
    standing = s.standing
    # The ledger cannot be written there, and a read that does write is still caught at COMMIT.
    if not is_write(statement) and (s.rules.read_only or "READ ONLY" in standing.modes):
        return
    evidence = s.evidence()
    evidence.add_write(fingerprint)
    key = statement.key or standing.active_key()
    if key and not evidence.claimed:
        yield from keys.claim_key(s, key, statement.digest or standing.digest)
    if s.rules.checks and evidence.first_values is None:
        yield from checks.take_first_values(s)


def launch(s: State, statement: Statement) -> None:
    """The statement is being sent now."""
    progress.start_statement(s, statement)
    standing = s.standing
    if standing.phase is Phase.IDLE and standing.wrapper is Wrapper.NONE:
        if statement.may_commit or (statement.standalone and could_write(statement)):
            s.attempt.may_have_committed = True
