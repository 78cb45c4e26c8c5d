"""The extended protocol: Parse, Bind, Describe, Execute and Close.

Messages are sent on as if all before them will succeed. That is safe, because after an error the
server skips the rest up to Sync. Only a statement that changes what later verdicts rest on makes
the next message wait for its reply.
"""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.standing import Phase, Wrapper, commits, could_write
from pgguard.policy.decide.verdicts import judge_text, needs_steps, wrapper_for
from pgguard.session import admission, answers, keys
from pgguard.session.expected import Definition, Description, Run
from pgguard.session.failures import refuse, skip
from pgguard.session.names import Prepared
from pgguard.session.state import Aborted, State, Steps
from pgguard.session.upstream import drain, forward_rest, send_extended, settle
from pgguard.sql.facts import Control, Kind, Naming, Script, Statement
from pgguard.sql.prepared import UNKNOWN_PORTAL, UNKNOWN_PREPARED, resolve
from pgguard.sql.reader import is_sensitive
from pgguard.wire import backend, frontend, tags
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, string_at

_DESCRIPTION: Final = Description()
_BIND_COMPLETE: Final = backend.BindComplete.build()
_NO_PARAMETERS: Final = backend.ParameterDescription.build(types=[])


def _effective(s: State, statement: Statement) -> Statement:
    naming = statement.naming
    if naming is Naming.EXECUTE or naming is Naming.FETCH:
        return resolve(statement, s.held_by_name(statement))
    return statement


def on_parse(s: State, message: bytes) -> Steps:
    name = string_at(message, HEADER_BYTES)
    start = HEADER_BYTES + len(name) + 1
    text = message[start:] if s.inbox.remaining else string_at(message, start)
    script = admission.read_sql(s, text) or (yield from admission.await_sql(s, text))
    statement = _statement_of(script)
    identified = statement is not None and (could_write(statement) or bool(statement.name))
    prepared = Prepared(statement, keys.fingerprint(s, text) if identified else b"")
    if s.rules.guards_reads:
        s.request.mention(statement)
    try:
        if s.failure is not None:
            raise Aborted
        refusal = _verdict_at_parse(s, name, text, script, statement)
        if refusal is not None:
            yield from refuse(s, refusal, statement)
        if answers.is_shown(s, statement):
            # The name must exist on the server, for Close and DEALLOCATE.
            message = frontend.Parse.build(name=name, sql=b"", types=[])
        elif statement is not None and s.rules.enforcing:
            if s.rules.repeatable or s.rules.guards_reads or s.standing.phase is Phase.FENCED:
                yield from _before_parse(s, statement)
        send_extended(s, message, Definition(s.statements, name, prepared))
        if s.inbox.remaining:
            yield from forward_rest(s, b"")
    except Aborted:
        for each in script.statements:
            # Unreadable text is never executed, so what it meant to do is noted here.
            skip(s, each, script.problem is not None and each.control is Control.BEGIN)
    s.statements.propose(name, prepared)


def _statement_of(script: Script) -> Statement | None:
    statements = script.statements
    if len(statements) == 1 and script.problem is None:
        return statements[0]
    if not statements and script.problem is None:
        return None
    # The server rejects several statements in one Parse; this only says what was attempted.
    harmless = bool(statements) and all(each.kind is Kind.READ for each in statements)
    return statements[0] if harmless else UNKNOWN_PREPARED


def _verdict_at_parse(
    s: State, name: bytes, text: bytes, script: Script, statement: Statement | None
) -> Refusal | None:
    if s.request.dialect_in_doubt and is_sensitive(text):
        return wording.dialect_in_doubt()
    if script.problem is not None:
        return wording.unreadable(script.problem)
    if name and s.statements.is_full():
        return admission.too_many_names()
    if statement is None or not s.rules.enforcing:
        return None
    statement = _effective(s, statement)
    # Parsing looks names up, which must not happen under the wrong role or for a denied table.
    if s.standing.phase is Phase.FENCED and not commits(statement):
        return admission.verdict(s, statement)
    return admission.limits_verdict(s, statement) or judge_text(s.rules, statement)


def _before_parse(s: State, statement: Statement) -> Steps:
    """Parse takes the transaction's snapshot, and is where most bad reads fail."""
    standing = s.standing
    if standing.phase is Phase.FENCED and statement.kind is Kind.READ:
        s.fence_status = tags.IN_TRANSACTION
    if s.rules.repeatable and standing.phase is Phase.IDLE and standing.wrapper is Wrapper.NONE:
        if wrapper_for(s.rules, standing, statement, False) is not Wrapper.NONE:
            yield from admission.set_wrapper(s, Wrapper.READ_WRITE)
    yield from admission.pin_modes(s, statement)
    if s.rules.guards_reads:
        yield from _guard(s, statement)


def _guard(s: State, statement: Statement) -> Steps:
    if s.standing.phase is Phase.OPEN and not s.request.guarded:
        yield from admission.approach(s, statement, False)
    admission.guard_read(s, statement)


def on_bind(s: State, message: bytes) -> Steps:
    name = string_at(message, HEADER_BYTES)
    source_name = string_at(message, HEADER_BYTES + len(name) + 1)
    known = s.statements.get(source_name)
    source = known or Prepared(UNKNOWN_PREPARED, source_name)
    portal = Prepared(source.statement, b"")
    statement = None if source.statement is None else _effective(s, source.statement)
    if statement is not None and keys.is_tracked(s, statement):
        parameters = _parameters(message[HEADER_BYTES + len(name) + len(source_name) + 2 :])
        portal.fingerprint = keys.identify(source.fingerprint, statement, parameters)
    if s.rules.guards_reads:
        s.request.mention(source.statement)
    try:
        if s.failure is not None:
            raise Aborted
        if len(name) and s.portals.is_full():
            yield from refuse(s, admission.too_many_names(), statement)
        if answers.is_shown(s, statement):
            yield from _bind_shown(s, name, portal, message)
            return
        # An unknown name is left to the server's own error, on which drivers prepare it anew.
        if statement is not None and (known is not None or s.standing.phase is Phase.FENCED):
            if s.rules.guards_reads or needs_steps(s.rules, s.standing, statement):
                yield from _before_bind(s, statement)
        send_extended(s, message, Definition(s.portals, name, portal))
        if s.inbox.remaining:
            portal.fingerprint = yield from forward_rest(s, portal.fingerprint)
    except Aborted:
        skip(s, statement, False)
    s.portals.propose(name, portal)


def _parameters(after_names: bytes) -> bytes:
    """The rest of a Bind, or nothing if it gives no values."""
    count_at = 2 + 2 * int.from_bytes(after_names[:2])
    return b"" if after_names[count_at : count_at + 2] == b"\0\0" else after_names


def _bind_shown(s: State, name: bytes, portal: Prepared, message: bytes) -> Steps:
    portal.result_format = max(frontend.Bind.parse(message).result_formats, default=0)
    yield from settle(s)
    s.portals.confirm(name, portal)
    s.to_client.append(_BIND_COMPLETE)


def _before_bind(s: State, statement: Statement) -> Steps:
    """A portal dies with its transaction, so wrappers change before Bind and not after it."""
    standing = s.standing
    changes_wrapper = wrapper_for(s.rules, standing, statement, False) is not standing.wrapper
    if changes_wrapper or (standing.phase is Phase.FENCED and not commits(statement)):
        refusal = admission.verdict(s, statement)
        if refusal is not None:
            yield from refuse(s, refusal, statement)
    yield from admission.approach(s, statement, False)
    if s.rules.guards_reads:
        admission.guard_read(s, statement)


def on_execute(s: State, message: bytes) -> Steps:
    portal = s.portals.get(string_at(message, HEADER_BYTES)) or Prepared(UNKNOWN_PORTAL, b"")
    statement = None if portal.statement is None else _effective(s, portal.statement)
    if s.rules.guards_reads:
        s.request.mention(portal.statement)
        s.request.executed = True
    run = Run(() if statement is None else (statement,), portal)
    run.rows = portal.rows
    run.resumes = portal.started
    try:
        if s.failure is not None:
            raise Aborted
        if statement is not None and not run.resumes:
            refusal = admission.verdict(s, statement)
            if refusal is not None:
                yield from refuse(s, refusal, statement)
            if needs_steps(s.rules, s.standing, statement):
                if answers.is_answered(s, statement):
                    yield from _answer(s, statement, portal)
                    return
                yield from admission.prepare(s, statement, portal.fingerprint, False)
                wrapped = s.standing.wrapper is not Wrapper.NONE
                run.hides_notices = wrapped and statement.control is Control.BEGIN
            if s.request.guarded:
                admission.guard_read(s, statement)
            admission.launch(s, statement)
            # Transaction control is judged every time, however often its portal is executed.
            portal.started = statement.control is Control.NONE
    except Aborted:
        skip(s, statement, True)
        return
    send_extended(s, message, run)
    if statement is None:
        return
    if s.rules.interrupts or statement.copies_in:
        yield from drain(s)
    elif _changes_later_verdicts(statement):
        s.request.must_wait = True


def _changes_later_verdicts(statement: Statement) -> bool:
    moves_transaction = statement.control is not Control.NONE or statement.standalone
    return moves_transaction or statement.naming is not Naming.NONE


def _answer(s: State, statement: Statement, portal: Prepared) -> Steps:
    if statement.shows and portal.finished:
        yield from settle(s)
        s.to_client.append(answers.SHOW_TAG)
    else:
        yield from answers.answer(s, statement, False)
        portal.finished = True


def _target_of(message: bytes) -> tuple[bool, bytes]:
    """Whether a Describe or Close is of a portal, and the name."""
    if len(message) > HEADER_BYTES:
        target = message[HEADER_BYTES]
        if target == tags.PORTAL or target == tags.STATEMENT:
            return target == tags.PORTAL, string_at(message, HEADER_BYTES + 1)
    raise ProtocolError("a Describe or Close message is malformed")


def on_describe(s: State, message: bytes) -> Steps | None:
    """Gives steps only for a statement that pgguard answers itself."""
    of_portal, name = _target_of(message)
    if s.failure is not None:
        return None
    held = (s.portals if of_portal else s.statements).get(name)
    if held is not None and held.statement is not None and answers.is_shown(s, held.statement):
        description = answers.describe(held.statement, held.result_format)
        return _reply_in_turn(s, description if of_portal else _NO_PARAMETERS + description)
    send_extended(s, message, _DESCRIPTION)
    return None


def _reply_in_turn(s: State, reply: bytes) -> Steps:
    yield from drain(s)
    if s.failure is None:
        s.to_client.append(reply)


def on_close(s: State, message: bytes) -> None:
    of_portal, name = _target_of(message)
    if s.failure is None:
        send_extended(s, message, Definition(s.portals if of_portal else s.statements, name, None))
