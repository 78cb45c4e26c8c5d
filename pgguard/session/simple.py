"""The simple protocol: Query, and the fast-path FunctionCall, which behaves like one."""

from mypy_extensions import mypyc_attr

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.rehearsal import QueryNames, Rehearsal
from pgguard.policy.decide.standing import Phase, Wrapper
from pgguard.policy.decide.verdicts import needs_steps
from pgguard.session import admission, answers, keys
from pgguard.session.expected import Run
from pgguard.session.failures import refuse, skip
from pgguard.session.state import Aborted, State, Steps
from pgguard.session.upstream import drain, forward_rest, has_had_its_turn, send_query, settle
from pgguard.sql.facts import Control, Naming, Script, Statement
from pgguard.sql.prepared import FUNCTION_CALL
from pgguard.sql.reader import is_sensitive
from pgguard.wire import tags
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame

_FUNCTION_CALL = Script((FUNCTION_CALL,))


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


def on_query(s: State, tag: int, message: bytes) -> Steps:
    """Leaves the Query, or its last piece, in flight. It ends its request unless it is skipped."""
    if s.unsynced:
        yield from drain(s)
    s.request.skips_query = s.failure is not None
    if tag == tags.FUNCTION_CALL:
        text = message
        script = _FUNCTION_CALL
    else:
        text = _text_of(s, message)
        script = admission.read_sql(s, text) or (yield from admission.await_sql(s, text))
    query = Query(message, text, script, _resolve_all(s, script))
    if s.rules.guards_reads:
        for statement in query.statements:
            s.request.mention(statement)
            s.request.executed = True
    try:
        if s.failure is not None:
            raise Aborted
        if script.problem is None and len(query.statements) == 1 and not s.unsynced:
            statement = query.statements[0]
            refusal = admission.verdict(s, statement)
            if refusal is not None:
                yield from refuse(s, refusal, statement)
            has_steps = s.rules.guards_reads or needs_steps(s.rules, s.standing, statement)
            if has_steps and not _fails_alone(s, statement):
                yield from _step(s, query, 0, len(text), False)
            else:
                _send_whole(s, query)
        else:
            yield from _run_several(s, query)
        if s.inbox.remaining:
            yield from _stream(s)
    except Aborted:
        for statement in query.statements[query.sent :]:
            skip(s, statement, True)


def _text_of(s: State, message: bytes) -> bytes:
    if s.inbox.remaining:
        return message[HEADER_BYTES:]
    end = len(message) - 1
    if end < HEADER_BYTES or message[end] != 0:
        raise ProtocolError("a Query message is malformed")
    return message[HEADER_BYTES:end]  # a zero byte inside it makes it unparsable


def _resolve_all(s: State, script: Script) -> tuple[Statement, ...]:
    """The statements, with each EXECUTE and FETCH standing for what it runs."""
    statements = script.statements
    if all(each.naming is Naming.NONE for each in statements):
        return statements
    names = QueryNames()
    return tuple(
        [
            each if each.naming is Naming.NONE else names.resolve(each, s.held_by_name(each))
            for each in statements
        ]
    )


def _fails_alone(s: State, statement: Statement) -> bool:
    """Postgres rejects a lone DECLARE outside BEGIN, and a wrapper must not hide that."""
    declares = statement.command == "DECLARE CURSOR" and not statement.holds_cursor
    return declares and s.standing.phase is Phase.IDLE and s.standing.wrapper is Wrapper.NONE


def _run_several(s: State, query: Query) -> Steps:
    statements = query.statements
    rehearsal = Rehearsal(s.rules, s.standing, len(statements))
    refusal = _unreadable(s, query)
    culprit = None
    if refusal is None:
        for statement in statements:
            rehearsal.play(statement)
            if has_had_its_turn(s):
                yield
        if statements:
            culprit = statements[0]
            refusal = admission.limits_verdict(s, culprit)
        step = rehearsal.first_refused
        if refusal is None and step is not None:
            refusal, culprit = step.refusal, step.statement
    if refusal is not None:
        yield from refuse(s, refusal, culprit)
    if s.failure is not None:
        raise Aborted
    # Versions of Postgres disagree on whether a Query commits the Executes before it.
    joins_batch = s.rules.enforcing and s.standing.phase is Phase.IDLE and s.attempt.statement_count
    if joins_batch and s.standing.wrapper is Wrapper.NONE:
        yield from admission.set_wrapper(s, Wrapper.READ_WRITE)
    if statements and (joins_batch or rehearsal.needs_steps or s.request.guarded):
        yield from _run_in_pieces(s, query)
    else:
        _send_whole(s, query)


def _unreadable(s: State, query: Query) -> Refusal | None:
    if s.request.dialect_in_doubt and is_sensitive(query.text):
        return wording.dialect_in_doubt()
    problem = query.script.problem
    return None if problem is None else wording.unreadable(problem)


def _send_whole(s: State, query: Query) -> None:
    if query.statements:
        admission.launch(s, query.statements[0])
    query.sent = len(query.statements)
    send_query(s, query.message, Run(query.statements, None))


def _stream(s: State) -> Steps:
    if s.queue.head is not None:
        streamed = yield from forward_rest(s, b"-" if s.rules.duplicate_window else b"")
        if streamed:
            s.evidence().add_write(streamed)


def _run_in_pieces(s: State, query: Query) -> Steps:
    ends = query.script.ends or (len(query.text),)
    dialect = s.dialect
    start = 0
    for index, statement in enumerate(query.statements):
        if index:
            yield from settle(s)
            if has_had_its_turn(s):
                yield
        end = ends[index]
        refusal = admission.verdict(s, statement)
        # The server would have read the whole text under the settings that it arrived in.
        if s.dialect != dialect and is_sensitive(query.text[start:end]):
            refusal = wording.dialect_in_doubt()
        if refusal is not None:
            yield from refuse(s, refusal, statement)
        yield from _step(s, query, start, end, len(ends) > 1)
        start = end


def _step(s: State, query: Query, start: int, end: int, split: bool) -> Steps:
    """Send the next statement as a Query of its own, with whatever must precede it."""
    statement = query.statements[query.sent]
    if answers.is_answered(s, statement):
        yield from answers.answer(s, statement, True)
        query.sent += 1
        return
    text = query.text[start:end]
    tracked = keys.is_tracked(s, statement)
    identity = keys.identify(keys.fingerprint(s, text), statement, b"") if tracked else b""
    yield from admission.prepare(s, statement, identity, split)
    if s.failure is not None:
        raise Aborted
    if s.rules.guards_reads:
        admission.guard_read(s, statement)
    admission.launch(s, statement)
    query.sent += 1
    run = Run((statement,), None)
    wrapped = s.standing.phase is Phase.IDLE and s.standing.wrapper is not Wrapper.NONE
    is_last = query.sent == len(query.statements)
    run.hides_notices = wrapped and statement.control is Control.BEGIN
    run.holds_tag = wrapped and is_last and statement.control is Control.NONE
    run.text = query.text
    run.offset = start
    send_query(s, frame(tags.QUERY, text + b"\0") if split else query.message, run)
    s.request.must_wait = statement.control is not Control.NONE
