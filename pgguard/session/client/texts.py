"""From a client's text to its facts, and to the identity by which work is compared."""

from collections.abc import Generator
from hashlib import sha256

from pgguard.policy.decide.block import Phase, could_write
from pgguard.session.context import Context
from pgguard.session.state.names import Prepared
from pgguard.session.state.sources import Source
from pgguard.sql import lexer
from pgguard.sql.copying import replace
from pgguard.sql.facts import Naming, Script, Statement
from pgguard.sql.prepared import FUNCTION_CALL
from pgguard.sql.reader import MAX_SQL_BYTES, too_large


def read_sql(s: Context, text: bytes) -> Script | None:
    """The facts, or None when `await_sql` must fetch them."""
    if s.record.wants_texts:
        s.record.text(text)
    size = len(text) + s.inbox.remaining
    if size > MAX_SQL_BYTES or s.inbox.remaining:
        return too_large(text, size)
    return s.services.reader.read(text, s.dialect.current)


def await_sql(s: Context, text: bytes) -> Generator[None, None, Script]:
    s.client.hand_out(text)
    while (script := s.client.take_script()) is None:
        yield
    return script


def held_by_name(s: Context, statement: Statement) -> Statement | None:
    """What the prepared statement or portal that an EXECUTE or FETCH names holds."""
    names = s.portals if statement.naming is Naming.FETCH else s.statements
    held = names.get(s.dialect.encode(statement.name))
    if held is None or held.statement is None:
        return None
    if not held.fingerprint:
        return held.statement
    return replace(held.statement, origin=held.statement.origin + held.fingerprint)


def fingerprint(s: Context, text: bytes) -> bytes:
    return lexer.fingerprint(_in_utf8(s, text))


def _in_utf8(s: Context, text: bytes) -> bytes:
    return text if s.dialect.codec == "utf-8" else s.dialect.decode(text).encode()


def keep_prepared(s: Context, statement: Statement, fingerprint: bytes, text: bytes) -> None:
    """For guards that read work, the text of a Parse or a PREPARE that may write."""
    if (body := statement.body) is not None:
        statement, fingerprint = body, body.origin
    if fingerprint and (could_write(statement) or statement.naming is Naming.EXECUTE):
        s.sources.keep(fingerprint, _in_utf8(s, text), s.statements.fingerprints)


def source_of_query(s: Context, statement: Statement, text: bytes) -> Source | None:
    keep_prepared(s, statement, b"", text)
    if statement is FUNCTION_CALL or not could_write(statement):
        return None
    return Source(_in_utf8(s, text), s.dialect.codec, None)


def source_of_bind(s: Context, prepared: Prepared, message: bytes, has_values: bool) -> Source:
    signature = prepared.signature() if has_values else None
    source = Source(s.sources.text_of(prepared.fingerprint), s.dialect.codec, signature)
    source.add_piece(message)
    size = len(message) + s.inbox.remaining
    if not s.sources.has_room_to_bind(s.transaction.attempt.number, size):
        source.drop_bind()
    return source


def identify(fingerprint: bytes, statement: Statement, parameters: bytes) -> bytes:
    """The identity of one write. It is the same in both protocols, unless it has parameters."""
    return sha256(fingerprint + statement.origin + parameters).digest()


def needs_identity(s: Context, statement: Statement) -> bool:
    if not s.rules.compares_work:
        guards = s.transaction.guards
        if not (statement.key or s.block.key or s.block.session_key):
            return False
        if guards is not None and guards.work.first_write and s.block.phase is Phase.OPEN:
            return False  # a key goes by the first write alone
    return could_write(statement)
