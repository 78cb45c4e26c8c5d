"""The simple protocol: Query, and the fast-path FunctionCall, which behaves like one."""

from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Phase, Wrapper, commits, ends_transaction
from pgguard.policy.decide.plan import FORWARD, Plan, QueryNames, QueryPlan, Route
from pgguard.policy.decide.refusal import Refusal
from pgguard.session import reloading
from pgguard.session.client import admission, answers, masking, texts
from pgguard.session.context import Context
from pgguard.session.record.usage import MAX_BREACHES
from pgguard.session.state import internal
from pgguard.session.state.flow import Aborted, Steps
from pgguard.session.state.internal import Hidden
from pgguard.session.state.names import Prepared
from pgguard.session.state.queue import Replying, Run
from pgguard.session.transaction import abort, lifecycle
from pgguard.session.transaction.waiting import drain, forward_rest, is_congested, settle
from pgguard.session.transaction.wrappers import set_wrapper
from pgguard.sql.facts import Control, Naming, Script, Statement
from pgguard.sql.prepared import FUNCTION_CALL
from pgguard.sql.reader import is_sensitive
from pgguard.wire import tags
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame

_FUNCTION_CALL: Final = Script((FUNCTION_CALL,))


@mypyc_attr(acyclic=True)
class Query:
    def __init__(
        self, message: bytes, text: bytes, script: Script, statements: tuple[Statement, ...]
    ) -> None:
        self.message = message
        self.text = text
        self.script = script
        self.statements = statements
        self.sent = 0  # how many of the statements have been sent or answered


def on_query(s: Context, tag: int, message: bytes) -> Steps:
    """Leaves the Query, or its last pieces, in flight."""
    if tag == tags.FUNCTION_CALL:
        text = message
        script = _FUNCTION_CALL
    else:
        text = _text_of(s, message)
        script = texts.read_sql(s, text) or (yield from texts.await_sql(s, text))
    query = Query(message, text, script, _resolve_all(s, script))
    if s.rules.saves_reads:
        for statement in query.statements:
            s.request.mention(statement, True)
    try:
        if s.request.failure is not None:
            raise Aborted
        if script.problem is None and len(query.statements) == 1 and s.server.is_synced():
            statement = query.statements[0]
            plan = admission.decide(s, statement, False)
            is_direct = admission.is_direct(s, plan) and not masking.concerns(s, statement)
            if is_direct or _fails_alone(s, statement, plan):
                _send_whole(s, query)
            else:
                yield from _send_piece(s, query, plan, 0, len(text))
        else:
            yield from _run_several(s, query)
        if s.inbox.remaining and s.server.queue.head is not None:
            streamed = yield from forward_rest(s, b"-" if s.rules.compares_work else b"", None)
            s.transaction.show_data(streamed)
    except Aborted:
        pass
    if query.sent < len(query.statements):
        yield from drain(s)  # so that the statements are skipped in their order
        for statement in query.statements[query.sent :]:
            abort.skip(s, statement, True)


def _text_of(s: Context, message: bytes) -> bytes:
    if s.inbox.remaining:
        return message[HEADER_BYTES:]
    end = len(message) - 1
    if end < HEADER_BYTES or message[end] != 0:
        raise ProtocolError("a Query message is malformed")
    return message[HEADER_BYTES:end]  # a zero byte inside it makes it unparsable


def _resolve_all(s: Context, script: Script) -> tuple[Statement, ...]:
    """The statements, with each EXECUTE and FETCH standing for what it runs."""
    statements = script.statements
    if all(each.naming is Naming.NONE for each in statements):
        return statements
    names = QueryNames()
    return tuple(
        [
            each if each.naming is Naming.NONE else names.resolve(each, texts.held_by_name(s, each))
            for each in statements
        ]
    )


def _fails_alone(s: Context, statement: Statement, plan: Plan) -> bool:
    """Postgres rejects a lone DECLARE outside BEGIN, and a wrapper must not hide that."""
    declares = statement.command == "DECLARE CURSOR" and not statement.holds_cursor
    return declares and plan.refusal is None and s.block.is_autocommit()


def _run_several(s: Context, query: Query) -> Steps:
    statements = query.statements
    # Versions of Postgres disagree on whether a Query commits the Executes before it.
    joins_batch = s.block.phase is Phase.IDLE and s.transaction.attempt.statement_count > 0
    must_split = joins_batch or s.request.has_read_savepoint
    if s.masks is not None:
        must_split = must_split or any(masking.concerns(s, each) for each in statements)
    if reloading.is_stale(s):  # a transaction that starts inside this Query takes the new policy
        must_split = must_split or any(ends_transaction(each) for each in statements[:-1])
    plan = QueryPlan(s.rules, s.block, statements, must_split and len(statements) > 1)
    refusal = _unreadable(s, query)
    culprit = None
    if refusal is None and statements:
        while plan.advance():
            if s.clock.turn_is_over():
                yield
        for culprit in statements if s.rules.budgeted else statements[:1]:
            if refusal := admission.past_limits(s, culprit):
                break
        if s.record.requires_audit and (unaudited := admission.unaudited(s, statements)):
            refusal, culprit = wording.audit_unavailable(), unaudited
        if not s.rules.enforcing:
            for breach, statement in plan.breaches()[:MAX_BREACHES]:
                abort.observe(s, breach, statement)
        elif refusal is None and plan.first_refused >= 0:
            refusal = plan.plans[plan.first_refused].refusal
            culprit = statements[plan.first_refused]
    if refusal is not None:
        yield from abort.refuse(s, refusal, culprit)
    if s.request.cancelled:
        yield from abort.honour_cancel(s)
    if s.request.failure is not None:
        raise Aborted
    if not s.rules.enforcing:
        _send_whole(s, query)
        return
    if joins_batch and s.block.wrapper is Wrapper.NONE:
        yield from set_wrapper(s, Wrapper.READ_WRITE)
    if statements and (must_split or plan.split or plan.plans[0] is not FORWARD):
        yield from _run_in_pieces(s, query)
    else:
        _send_whole(s, query)


def _unreadable(s: Context, query: Query) -> Refusal | None:
    if s.dialect.may_misread(query.text):
        return wording.dialect_in_doubt()
    problem = query.script.problem
    return None if problem is None else wording.unreadable(problem)


def _send_whole(s: Context, query: Query) -> None:
    if query.statements:
        lifecycle.start_statement(s, query.statements[0])
    query.sent = len(query.statements)
    s.server.send_query(query.message, Run(query.statements, None, Replying.AS_THEY_ARE))


def _run_in_pieces(s: Context, query: Query) -> Steps:
    """The pieces follow one another without waiting, unless a reply can change the next plan."""
    ends = query.script.ends or (len(query.text),)
    dialect = s.dialect.current
    start = 0
    for index, statement in enumerate(query.statements):
        if index:
            yield from _before_next_piece(s, query.statements[index - 1], statement)
        end = ends[index]
        plan = admission.decide(s, statement, len(ends) > 1)
        # The server would have read the whole text under the settings that it arrived in.
        if s.dialect.current != dialect and is_sensitive(query.text[start:end]):
            plan = Plan(plan.route, plan.wrapper, wording.dialect_in_doubt())
        yield from _send_piece(s, query, plan, start, end)
        start = end


def _before_next_piece(s: Context, previous: Statement, statement: Statement) -> Steps:
    in_block = s.block.phase is Phase.OPEN or s.block.wrapper is not Wrapper.NONE
    moves = statement.control is not Control.NONE and not commits(statement)
    unsure = s.request.must_wait or previous.changes_dialect
    if unsure or moves or not in_block:
        yield from settle(s)
    while is_congested(s) or s.clock.turn_is_over():
        yield
    if s.request.failure is not None:
        raise Aborted
    if reloading.is_stale(s):
        reloading.follow_policy(s, True)
    if s.server.is_synced() and s.server.queue.head is not None:
        s.server.send_extended(internal.TRIPWIRE, Hidden(3))


def _send_piece(s: Context, query: Query, plan: Plan, start: int, end: int) -> Steps:
    """Send the next statement as a Query of its own, with whatever must go with it."""
    statement = query.statements[query.sent]
    if plan.route is Route.ANSWER and plan.refusal is None:
        yield from answers.answer(s, statement, True)
        query.sent += 1
        return
    text = query.text[start:end]
    identity = b""
    if texts.needs_identity(s, statement):
        identity = texts.identify(texts.fingerprint(s, text), statement, b"")
    source = texts.source_of_query(s, statement, text) if s.rules.reads_work else None
    yield from admission.admit(s, statement, plan, identity, source)
    rewritten, on_trial = None, False
    if masking.concerns(s, statement):
        on_trial = len(query.statements) == 1 and masking.can_be_tried(s, statement)
        rewritten = yield from masking.mask(s, statement, text, query.text[:start], on_trial)
        text = text if rewritten is None else masking.text_of(s, rewritten)
    query.sent += 1
    is_last = query.sent == len(query.statements)
    if not is_last and admission.opens_afresh(s, statement):
        _send_begin(s, statement, text)
        return
    run = Run((statement,), None, _replying(s, statement, is_last))
    run.locate(query.text, start, rewritten)
    admission.launch(s, statement, run)
    is_whole = len(query.statements) == 1 and rewritten is None
    s.server.send_query(query.message if is_whole else frame(tags.QUERY, text + b"\0"), run)
    if on_trial and rewritten is not None:
        yield from masking.see_through(s, statement, query.text, run)
    if admission.needs_follow_up(s, statement):
        yield from admission.after_sending(s, statement)


def _replying(s: Context, statement: Statement, is_last: bool) -> Replying:
    if s.block.phase is Phase.IDLE and s.block.wrapper is not Wrapper.NONE:
        if statement.control is Control.BEGIN:
            return Replying.WITHOUT_NOTICES
        if is_last and statement.control is Control.NONE:
            return Replying.TAG_AFTER_COMMIT
    return Replying.AS_THEY_ARE


def _send_begin(s: Context, statement: Statement, text: bytes) -> None:
    """By Execute: if it fails, the pieces behind it are skipped, where they would autocommit."""
    run = Run((statement,), Prepared(statement, b""), Replying.AS_THEY_ARE)
    admission.launch(s, statement, run)
    s.server.send_extended(internal.opening(text), Hidden(4))
    s.server.send_extended(internal.EXECUTE, run)
    s.server.send_extended(internal.CLOSE_BOTH, Hidden(2))
