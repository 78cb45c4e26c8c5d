"""Exactly once: claims a key's marker in the client's own transaction."""

import json
import re
from hashlib import sha256
from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.scope import in_scope
from pgguard.schema import calls
from pgguard.session.guards import markers
from pgguard.session.guards.markers import Marker
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.wire import errors
from pgguard.wire.errors import Error

_HEX_DIGEST: Final = re.compile(r"[0-9a-f]{64}")


def claim(work: Work, key: str, digest: str) -> InternalQuery:
    """It fails if the key is used, so the write can be sent right behind it."""
    identity = sha256(digest.encode()).digest() if digest else work.first_write
    if work.block.applies and _HEX_DIGEST.fullmatch(digest):
        identity = bytes.fromhex(digest)  # that of the agent's own attempt, which a resend has too
    work.note_key_identity(identity)
    work.attempt.note_key(key)
    names = in_scope(work.settings.names, work.profile.scope_settings)
    encode = work.dialect.encode
    settings = encode(json.dumps(names, ensure_ascii=False)) if names else None
    return InternalQuery(
        calls.CLAIM_KEY, (encode(key), identity.hex().encode(), settings), awaited=False
    )


def explain_error(work: Work, own: InternalQuery, error: Error) -> Exchange:
    if own.sql == calls.SEAL and error.sqlstate == calls.MARKER_LOST:
        raise Refused(
            Refusal(
                Rule.NOTHING_COMMITTED,
                "This transaction no longer holds its ledger marker, so it could be applied twice.",
                "Send the whole unit again under the same key, without changing the session user.",
            )
        )
    if own.sql != calls.CLAIM_KEY:
        return
    if error.sqlstate == markers.SERIALIZATION_FAILURE:
        # Settings made for the transaction are gone now, so the scope comes from the first claim.
        again = InternalQuery(
            calls.CLAIM_KEY_IN_SCOPE, (*own.parameters[:2], error.field(errors.DETAIL))
        )
        yield markers.afresh(again)
        error = again.error or error
    if error.sqlstate in (calls.ALREADY_APPLIED, calls.KEY_REUSED, calls.OTHER_SCOPE):
        raise Refused(
            _refusal(work, error.sqlstate, work.dialect.decode(error.field(errors.DETAIL)))
        )


def _refusal(work: Work, sqlstate: str, detail: str) -> Refusal:
    key = work.attempt.key
    if sqlstate == calls.OTHER_SCOPE:
        return Refusal(
            Rule.KEY_REUSED,
            f"The key '{key}' belongs to work that committed in another scope, with other values "
            f"for {detail}.",
            "If this is other work, such as another tenant's, send it under a new key. If it is a "
            "retry, it is done: stop.",
        )
    marker = Marker(detail)
    work.attempt.note_original(marker.receipt)
    undo = marker.describe_undo()
    if sqlstate == calls.KEY_REUSED:
        rule = Rule.KEY_REUSED
        happened = f"The key '{key}' belongs to different work, which committed"
        advice = "If this is new work, send it under a new key. If it is a retry, it is done: stop."
    else:
        rule = Rule.ALREADY_APPLIED
        happened = f"The work under the key '{key}' already committed"
        advice = "It is done: do not send it again."
        if undo:
            advice = "Do not send it again unless the user asks; then send it under a new key."
    return Refusal(rule, f"{happened}{marker.describe()}.{undo}", advice, detail=marker.stored)
