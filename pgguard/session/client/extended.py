"""The extended protocol: Parse, Bind, Describe, Execute and Close.

Messages are sent on as if all before them will succeed. That is safe, because after an error the
server skips the rest up to Sync. Only a statement that changes what later plans rest on makes
the next message wait for its reply.
"""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Phase, Wrapper, commits, could_write
from pgguard.policy.decide.plan import Route, plan_statement
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.verdicts import judge, judge_text
from pgguard.session.client import admission, answers, masking, texts
from pgguard.session.context import Context
from pgguard.session.state.flow import Aborted, Steps
from pgguard.session.state.names import Prepared
from pgguard.session.state.queue import DESCRIPTION, Definition, Description, Replying, Run
from pgguard.session.state.sources import Signature
from pgguard.session.transaction import abort, pins, principal, read_savepoint
from pgguard.session.transaction.waiting import drain, forward_rest, settle
from pgguard.sql.facts import Control, Kind, Naming, Script, Statement
from pgguard.sql.prepared import (
    SEVERAL_IN_PARSE,
    UNKNOWN_PORTAL,
    UNKNOWN_PREPARED,
    before_binding,
    resolve,
    with_bound_settings,
)
from pgguard.wire import backend, frontend, tags, values
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame, string_at

_BIND_COMPLETE: Final = backend.BindComplete.build()
_NO_PARAMETERS: Final = backend.ParameterDescription.build(types=[])


def _effective(s: Context, statement: Statement) -> Statement:
    naming = statement.naming
    if naming is Naming.EXECUTE or naming is Naming.FETCH:
        return resolve(statement, texts.held_by_name(s, statement))
    return statement


def on_parse(s: Context, message: bytes) -> Steps:
    name = string_at(message, HEADER_BYTES)
    start = HEADER_BYTES + len(name) + 1
    text = message[start:] if s.inbox.remaining else string_at(message, start)
    script = texts.read_sql(s, text) or (yield from texts.await_sql(s, text))
    statement = _statement_of(script)
    prepared = prepare(s, statement, text)
    if s.rules.reads_work and statement is not None:
        texts.keep_prepared(s, statement, prepared.fingerprint, text)
    if s.rules.saves_reads:
        s.request.mention(statement, False)
    try:
        if s.request.failure is not None:
            raise Aborted
        refusal = _verdict_at_parse(s, name, text, script, statement)
        if refusal is not None:
            yield from abort.refuse(s, refusal, statement)
        if s.request.cancelled:
            yield from abort.honour_cancel(s)
        rewritten = None
        if answers.is_shown(s, statement):
            # The name must exist on the server, for Close and DEALLOCATE.
            message = frontend.Parse.build(name=name, sql=b"", types=[])
        elif statement is not None and s.rules.enforcing:
            if s.rules.isolates or s.rules.saves_reads or s.block.phase is Phase.FENCED:
                yield from _before_parse(s, statement)
            if s.rules.pins:
                pins.before_look_up(s, statement)
            if masking.concerns(s, statement) and len(script.statements) == 1:
                rewritten = yield from masking.mask(s, statement, text, b"", False)
        if rewritten is not None:
            types = message[start + len(text) :]
            message = frame(tags.PARSE, name + b"\0" + masking.text_of(s, rewritten) + types)
        s.server.send_extended(message, Definition(s.statements, name, prepared, rewritten))
        if s.inbox.remaining:
            yield from forward_rest(s, b"", None)
    except Aborted:
        for each in script.statements:
            # Unreadable text is never executed, so what it meant to do is noted here.
            abort.skip(s, each, script.problem is not None and each.control is Control.BEGIN)
    s.statements.propose(name, prepared)


def prepare(s: Context, statement: Statement | None, text: bytes) -> Prepared:
    identified = statement is not None and (could_write(statement) or bool(statement.name))
    return Prepared(statement, texts.fingerprint(s, text) if identified else b"")


def _statement_of(script: Script) -> Statement | None:
    statements = script.statements
    if len(statements) == 1 and script.problem is None:
        return statements[0]
    if not statements and script.problem is None:
        return None
    # The server rejects several statements in one Parse; this only says what was attempted.
    harmless = bool(statements) and all(each.kind is Kind.READ for each in statements)
    if harmless:
        return statements[0]
    return SEVERAL_IN_PARSE if script.problem is None else UNKNOWN_PREPARED


def _verdict_at_parse(
    s: Context, name: bytes, text: bytes, script: Script, statement: Statement | None
) -> Refusal | None:
    if s.dialect.may_misread(text):
        return wording.dialect_in_doubt()
    if script.problem is not None:
        return wording.unreadable(script.problem)
    if name and s.statements.is_full():
        return admission.too_many_names()
    if statement is None or not s.rules.enforcing:
        return None
    statement = _effective(s, statement)
    if statement.setting_parameters:
        statement = before_binding(statement)
    refusal = admission.past_limits(s, statement)
    if len(script.statements) > 1:
        return refusal  # the server rejects them before it looks up any name
    # Parsing looks names up, which must not happen under the wrong role or for a denied table.
    if s.block.phase is Phase.FENCED and not commits(statement):
        return refusal or judge(s.rules, s.block, statement)
    return refusal or judge_text(s.rules, s.block, statement)


def _before_parse(s: Context, statement: Statement) -> Steps:
    """Parse takes the transaction's snapshot, and is where most bad reads fail."""
    block = s.block
    if block.phase is Phase.FENCED:
        if statement.kind is Kind.READ:
            s.fence.show_recovered()
        return
    plan = plan_statement(s.rules, block, statement, False)
    if plan.route is Route.GUARD:
        opens = s.rules.isolates and block.is_autocommit() and plan.wrapper is not Wrapper.NONE
        wrapper = Wrapper.READ_WRITE if opens else block.wrapper
        yield from admission.enter_transaction(s, statement, wrapper)
    if s.rules.saves_reads:
        read_savepoint.before(s, statement)


def on_bind(s: Context, message: bytes) -> Steps:
    name = string_at(message, HEADER_BYTES)
    principal.require_own_name(name)
    source_name = string_at(message, HEADER_BYTES + len(name) + 1)
    known = s.statements.get(source_name)
    source = known or Prepared(UNKNOWN_PREPARED, source_name)
    held = source.statement
    if s.rules.saves_reads:
        s.request.mention(held, False)
    if held is not None and len(held.set_to):
        held = with_bound_settings(held, values.bound(message)[1])
    portal = Prepared(held, b"")
    statement = None if held is None else _effective(s, held)
    if statement is not None and texts.needs_identity(s, statement):
        parameters = _parameters(message[HEADER_BYTES + len(name) + len(source_name) + 2 :])
        portal.identify(texts.identify(source.fingerprint, statement, parameters))
        if s.rules.reads_work and known is not None:
            portal.keep(texts.source_of_bind(s, known, message, len(parameters) > 0))
    try:
        if s.request.failure is not None:
            raise Aborted
        if len(name) and s.portals.is_full():
            yield from abort.refuse(s, admission.too_many_names(), statement)
        if answers.is_shown(s, statement):
            yield from _bind_shown(s, name, portal, message)
            return
        # An unknown name is left to the server's own error, on which drivers prepare it anew.
        if statement is not None and (known is not None or s.block.phase is Phase.FENCED):
            plan = plan_statement(s.rules, s.block, statement, False)
            if s.rules.enforcing and plan.route is not Route.FORWARD:
                yield from _before_bind(s, statement, plan.wrapper, plan.refusal)
            if s.rules.saves_reads:
                read_savepoint.before(s, statement)
        if portal.source is not None:
            _ask_for_types(s, source_name, portal.source.signature)
        s.server.send_extended(message, Definition(s.portals, name, portal))
        if s.inbox.remaining:
            portal.identify((yield from forward_rest(s, portal.fingerprint, portal.source)))
    except Aborted:
        abort.skip(s, statement, False)
    s.portals.propose(name, portal)


def _ask_for_types(s: Context, name: bytes, signature: Signature | None) -> None:
    """Those that a driver declares may be missing, or vary from one run to the next."""
    if signature is not None and signature.types is None:
        describe = frame(tags.DESCRIBE, b"S" + name + b"\0")
        s.server.send_extended(describe, Description(signature))


def _parameters(after_names: bytes) -> bytes:
    """The rest of a Bind, or nothing if it gives no values."""
    count_at = 2 + 2 * int.from_bytes(after_names[:2])
    return b"" if after_names[count_at : count_at + 2] == b"\0\0" else after_names


def _bind_shown(s: Context, name: bytes, portal: Prepared, message: bytes) -> Steps:
    portal.ask_for_format(max(frontend.Bind.parse(message).result_formats, default=0))
    yield from settle(s)
    s.portals.confirm(name, portal)
    s.outbox.send(_BIND_COMPLETE)


def _before_bind(
    s: Context, statement: Statement, wrapper: Wrapper, refusal: Refusal | None
) -> Steps:
    """A portal dies with its transaction, so wrappers change before Bind and not after it."""
    block = s.block
    if wrapper is not block.wrapper or (block.phase is Phase.FENCED and not commits(statement)):
        refusal = admission.past_limits(s, statement) or refusal
        if refusal is not None:
            yield from abort.refuse(s, refusal, statement)
    yield from admission.enter_transaction(s, statement, wrapper)
    if s.rules.pins and refusal is None:
        yield from pins.before(s, statement)


def on_execute(s: Context, message: bytes) -> Steps:
    portal = s.portals.get(string_at(message, HEADER_BYTES)) or Prepared(UNKNOWN_PORTAL, b"")
    statement = None if portal.statement is None else _effective(s, portal.statement)
    if s.rules.saves_reads:
        s.request.mention(portal.statement, True)
    try:
        if s.request.failure is not None:
            raise Aborted
        if statement is None or portal.started_as:
            run = Run(() if statement is None else (statement,), portal, Replying.AS_THEY_ARE)
            run.account()
            if statement is not None:
                s.block.resume_portal()
        else:
            plan = admission.decide(s, statement, False)
            if not admission.is_direct(s, plan):
                if plan.route is Route.ANSWER and plan.refusal is None:
                    yield from _answer(s, statement, portal)
                    return
                yield from admission.admit(s, statement, plan, portal.fingerprint, portal.source)
            run = start_portal(s, statement, portal)
    except Aborted:
        abort.skip(s, statement, True)
        return
    s.server.send_extended(message, run)
    if s.rules.interrupts:
        s.server.flush()  # so that each statement's end shows when it happens
    if statement is not None and admission.needs_follow_up(s, statement):
        try:
            yield from admission.after_sending(s, statement)
        except Aborted:
            return


def start_portal(s: Context, statement: Statement, portal: Prepared) -> Run:
    run = Run((statement,), portal, _replying(s, statement))
    admission.launch(s, statement, run)
    # Transaction control is judged every time, however often its portal is executed.
    if statement.control is Control.NONE:
        portal.start(s.transaction.attempt.statement_count)
    return run


def _replying(s: Context, statement: Statement) -> Replying:
    takes_over = statement.control is Control.BEGIN and s.block.wrapper is not Wrapper.NONE
    return Replying.WITHOUT_NOTICES if takes_over else Replying.AS_THEY_ARE


def _answer(s: Context, statement: Statement, portal: Prepared) -> Steps:
    if statement.shows and portal.finished:
        yield from settle(s)
        s.outbox.send(answers.SHOW_TAG)
    else:
        yield from answers.answer(s, statement, False)
        portal.stop(True)


def _target_of(message: bytes) -> tuple[bool, bytes]:
    """Whether a Describe or Close is of a portal, and the name."""
    if len(message) > HEADER_BYTES:
        target = message[HEADER_BYTES]
        if target == tags.PORTAL or target == tags.STATEMENT:
            return target == tags.PORTAL, string_at(message, HEADER_BYTES + 1)
    raise ProtocolError("a Describe or Close message is malformed")


def on_describe(s: Context, message: bytes) -> Steps | None:
    """Gives steps only for a statement that pgguard answers itself."""
    of_portal, name = _target_of(message)
    if s.request.failure is not None:
        return None
    held = (s.portals if of_portal else s.statements).get(name)
    if held is not None and held.statement is not None and answers.is_shown(s, held.statement):
        description = answers.describe(held.statement, held.result_format)
        return _reply_in_turn(s, description if of_portal else _NO_PARAMETERS + description)
    if s.rules.pins and s.rules.enforcing and not of_portal:
        if held is not None and held.statement is not None:
            pins.before_look_up(s, held.statement)
    s.server.send_extended(message, DESCRIPTION)
    return None


def _reply_in_turn(s: Context, reply: bytes) -> Steps:
    yield from drain(s)
    if s.request.failure is None:
        s.outbox.send(reply)


def on_close(s: Context, message: bytes) -> None:
    of_portal, name = _target_of(message)
    if s.request.failure is None:
        names = s.portals if of_portal else s.statements
        s.server.send_extended(message, Definition(names, name, None))
