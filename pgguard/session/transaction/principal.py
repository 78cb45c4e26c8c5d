"""Tells each transaction who is asking, in a way that no SQL can imitate.

The principal goes in a setting, which any function can change. The proof is a portal that is bound
and never run. Its name is a hash of the principal, and its statement is one for which SQL cannot
open a cursor, so only the protocol can make it. It ends with the transaction, which leaves nothing
to replay and nothing on a pooled server. `schema/functions/principal.sql` looks for it.
"""

import hashlib
import json
from functools import lru_cache
from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.policy.decide.principal import PRINCIPAL_SETTING, Principal
from pgguard.session.context import Context
from pgguard.session.state import internal
from pgguard.session.state.internal import Hidden, InternalQuery
from pgguard.wire import values
from pgguard.wire.frames import HEADER_BYTES, ProtocolError

_PROOF_PREFIX: Final = b"pgguard.principal."
_PROOF_DIGITS: Final = 44  # a portal's name is cut at 63 bytes
_PROOF_STATEMENT: Final = b"RESET pgguard.principal"
# The values are a parameter, since the role's other sessions can read a statement's text. They
# are ASCII in both directions, which is the same in every client encoding.
_SET: Final = b"SELECT pg_catalog.set_config(key, value, true) FROM pg_catalog.json_each_text($1)"
_SET_UNLESS_PAUSED: Final = _SET + b", pgguard.require_unpaused($2)"
HAS_PAUSES_QUERY: Final = "SELECT pg_catalog.to_regproc('pgguard.require_unpaused') IS NOT NULL"
_READ: Final = b"""
    SELECT name, pg_catalog.encode(pg_catalog.convert_to(setting, 'UTF8'), 'hex')
    FROM pg_catalog.json_array_elements_text($1) AS names (name),
        pg_catalog.left(pg_catalog.current_setting(name, true), 1000) AS setting
    WHERE setting OPERATOR(pg_catalog.<>) ''"""


class Messages:
    """What is the same in all of a principal's transactions."""

    def __init__(self, principal: Principal, audited: tuple[str, ...]) -> None:
        settings = dict(principal.settings)
        claim = json.dumps(
            {
                "id": principal.digest(),
                "subject": principal.subject or None,
                "settings": settings,
                "audit_settings": audited,
            }
        )
        digest = hashlib.sha256(claim.encode()).hexdigest()[:_PROOF_DIGITS]
        self.settings = json.dumps({**settings, PRINCIPAL_SETTING: claim}).encode()
        self.proof = internal.binding(_PROOF_PREFIX + digest.encode(), _PROOF_STATEMENT)
        self.subject = json.dumps(principal.subject).encode()
        self.audited = json.dumps(audited).encode()


@lru_cache(maxsize=4096)
def _messages(principal: Principal, audited: tuple[str, ...]) -> Messages:
    return Messages(principal, audited)


@mypyc_attr(acyclic=True)
class AuditedValues(InternalQuery):
    def __init__(self, names: bytes, found: dict[str, str]) -> None:
        super().__init__(_READ, (names,))
        self._found = found

    def add_row(self, message: bytes) -> None:
        name, value = values.unpack(message, HEADER_BYTES)
        text = bytes.fromhex((value or b"").decode()).decode(errors="replace")
        self._found[(name or b"").decode()] = text


def pin(s: Context) -> None:
    """For the rest of the server's transaction. Nothing waits for the answers."""
    login, audited = s.record.vitals.login, s.rules.profile.audit_settings
    messages = _messages(login.principal, audited)
    if login.can_be_paused:
        setting = InternalQuery(_SET_UNLESS_PAUSED, (messages.settings, messages.subject))
    else:
        setting = InternalQuery(_SET, (messages.settings,))
    s.server.send_internal(setting)
    s.server.send_extended(messages.proof, Hidden(internal.BINDING_REPLIES))
    if audited:
        s.server.send_internal(AuditedValues(messages.audited, s.transaction.attempt.audited()))


def pin_again(s: Context) -> None:
    """In a transaction of pgguard's own that follows a rollback, which undid any SET LOCAL."""
    seen = s.transaction.attempt.audit_settings
    if seen:
        s.server.send_internal(InternalQuery(_SET, (json.dumps(seen).encode(),)))
    pin(s)


def pin_for_show(s: Context) -> None:
    """With no query, which would take the transaction's snapshot too early."""
    for name, value in s.record.vitals.login.principal.settings:
        escaped = "".join([f"\\U{ord(each):08x}" for each in value])
        s.server.send_internal(InternalQuery(f"SET LOCAL \"{name}\" = E'{escaped}'".encode()))


def require_own_name(portal: bytes) -> None:
    """Under every profile, since the proof says nothing of the profile that let it be made."""
    if portal.startswith(_PROOF_PREFIX):
        raise ProtocolError(f"portal names that begin with {_PROOF_PREFIX.decode()} are reserved")
