"""Exactly once: claiming and sealing markers in the client's own transaction."""

import json
from collections.abc import Generator
from hashlib import sha256
from typing import Any, Final

from pgguard.ledger import calls
from pgguard.ledger.survey import Row
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.standing import could_write
from pgguard.session import truth
from pgguard.session.failures import refuse
from pgguard.session.record.attempt import Outcome, timestamp
from pgguard.session.recovery import roll_back
from pgguard.session.state import Aborted, State, Steps
from pgguard.session.upstream import ask, drain, send_own
from pgguard.sql import lexer
from pgguard.sql.facts import Statement

_SERIALIZATION_FAILURE: Final = "40001"
_MAX_WRITES_NAMED: Final = 5

Parameters = tuple[bytes | None, ...]


def fingerprint(s: State, text: bytes) -> bytes:
    if s.codec != "utf-8":
        text = text.decode(s.codec, "replace").encode()
    return lexer.fingerprint(text)


def identify(fingerprint: bytes, statement: Statement, parameters: bytes) -> bytes:
    """The identity of one write. It is the same in both protocols, unless it has parameters."""
    return sha256(fingerprint + statement.origin + parameters).digest()


def is_tracked(s: State, statement: Statement) -> bool:
    """Whether the statement's identity may be needed."""
    if statement.key or s.standing.key or s.standing.session_key or s.rules.duplicate_window:
        return could_write(statement)
    return False


def claim_key(s: State, key: str, digest: str) -> Steps:
    evidence = s.evidence()
    identity = sha256(digest.encode()).digest() if digest else evidence.first_write
    s.attempt.key = key
    yield from _claim(s, calls.CLAIM, (s.encode(key), identity.hex().encode()), key)
    evidence.claimed = True


def seal(s: State) -> Steps:
    """Store the receipt, and so learn that this transaction still holds its markers."""
    key = s.encode(s.standing.active_key()) or None
    work = None
    if s.rules.duplicate_window:
        work = s.evidence().work.hexdigest().encode()
        window = repr(s.rules.duplicate_window).encode()
        yield from _claim(s, calls.CLAIM_DUPLICATE, (work, window, b"t" if key else b"f"), "")
    if key is None and work is None:
        return
    receipt = s.attempt.receipt()
    receipt.update(outcome=Outcome.COMMITTED.value, ended_at=timestamp(s.now))
    stored = s.encode(json.dumps(receipt, ensure_ascii=False))
    sealed = yield from ask(s, calls.SEAL, (key, work, stored))
    if sealed.value() != b"t":
        lost = Refusal(
            Rule.NOTHING_COMMITTED,
            "This transaction no longer holds its ledger marker, so it could be applied twice.",
            "Send the whole unit again under the same key, without changing the session's user.",
        )
        yield from refuse(s, lost, None)


def _claim(s: State, sql: bytes, parameters: Parameters, key: str) -> Steps:
    claim = send_own(s, sql, parameters)
    yield from drain(s)
    failure = s.failure
    if failure is None:
        refusal = _refusal_for(s, claim.rows[0], key)
        if refusal is not None:
            yield from refuse(s, refusal, None)
        return
    if claim.failed and failure.refusal is None:
        if failure.sqlstate in calls.MISSING_SQLSTATES:
            failure.refusal = _ledger_missing()
        elif failure.sqlstate == _SERIALIZATION_FAILURE:
            failure.refusal = yield from _ask_afresh(s, sql, parameters, key)
    raise Aborted


def _ask_afresh(
    s: State, sql: bytes, parameters: Parameters, key: str
) -> Generator[None, None, Refusal | None]:
    """Above READ COMMITTED the winner's marker is out of sight, so look from a new transaction."""
    yield from roll_back(s)
    send_own(s, b"BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE")
    send_own(s, b"SET LOCAL lock_timeout = '2s'")
    claim = send_own(s, sql, parameters)
    yield from drain(s)
    return _refusal_for(s, claim.rows[0], key) if claim.rows else None


def _refusal_for(s: State, answer: Row, key: str) -> Refusal | None:
    status, stored = answer
    if status == calls.CLAIMED:
        return None
    detail = (stored or b"null").decode(s.codec, "replace")
    receipt = json.loads(detail)
    s.attempt.original = receipt
    earlier = _describe(receipt)
    if status == calls.KEY_REUSED:
        return Refusal(
            Rule.KEY_REUSED,
            f"The key '{key}' belongs to different work, which committed{earlier}.",
            "If this is new work, send it under a new key. If it is a retry, it is done: stop.",
            detail=detail,
        )
    if key:
        happened = f"The work under the key '{key}' already committed{earlier}."
        advice = "It is done: do not send it again."
    else:
        happened = f"A transaction with exactly these writes already committed{earlier}."
        advice = (
            "It is done: do not send it again. Only if it must really happen a second time, "
            "start it with BEGIN /* pgguard key='a-new-unique-name' */."
        )
    return Refusal(Rule.ALREADY_APPLIED, happened, advice, detail=detail)


def _describe(receipt: Any) -> str:
    # A role can store any JSON under its own keys, by calling the ledger directly.
    try:
        writes = [_describe_write(write) for write in receipt["writes"][:_MAX_WRITES_NAMED]]
        return f" at {receipt['ended_at']} (receipt {receipt['id']}: {', '.join(writes)})"
    except (LookupError, TypeError):
        return ""


def _describe_write(write: Any) -> str:
    subject = " ".join([write["command"], *write["tables"]])
    rows = write["rows"]
    return f"{subject} ({truth.count_of(rows, 'row')})" if isinstance(rows, int) else subject


def _ledger_missing() -> Refusal:
    return Refusal(
        Rule.LEDGER_MISSING,
        "This database has no usable pgguard ledger, which keys and duplicate_window need.",
        "Stop, and ask an operator to run: pgguard ledger install --dsn <this database>",
    )
