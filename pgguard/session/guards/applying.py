"""Notes what a replay of held work will need, and holds a replay to the approval that it names."""

import json
import re
from typing import Final

import msgspec

from pgguard.policy.decide.block import could_write
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.schema import approval_calls as calls
from pgguard.schema import circumstances
from pgguard.schema.circumstances import Circumstances
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.remarks import tends_request
from pgguard.sql.settings import ALL, UNKNOWN

_CHANGES_MEANING: Final = frozenset((*circumstances.SETTINGS, "client_encoding", ALL, UNKNOWN))
_ON_A_CURSOR: Final = re.compile(rb"where current of", re.IGNORECASE)
_RAW_BYTES: Final = re.compile(rb'[{,]"(?:hex|copy)":')  # as StoredWork keeps them


def ask_circumstances() -> InternalQuery:
    return InternalQuery(circumstances.READ)


def read_circumstances(work: Work, answered: InternalQuery) -> bytes:
    settings, isolation = [work.dialect.decode(value) for value in answered.row(2)[:2]]
    found = Circumstances(
        settings=json.loads(settings),
        isolation=isolation,
        defers=any(each.command == "SET CONSTRAINTS" for each in work.attempt.all_statements()),
        key=work.attempt.key,
        identity=work.key_identity.hex(),
        issuer=work.profile.issuer or "",
    )
    return work.dialect.encode(msgspec.json.encode(found).decode())


def why_not_replayable(work: Work, answered: InternalQuery, text: bytes) -> str:
    """What ties the work `text` to its session, to follow "because"."""
    if answered.row(3)[2] == b"t":
        return "it uses a temporary table from an earlier transaction"
    if _ON_A_CURSOR.search(text):
        return "it writes through a cursor"
    if work.dialect.codec != "utf-8" and _RAW_BYTES.search(text):
        return f"it sent binary values or COPY data in {work.dialect.current.encoding}"
    has_written = False
    for statement in work.attempt.all_statements():
        if has_written and not _CHANGES_MEANING.isdisjoint(statement.settings):
            return "it changes a setting that bears on its statements after its first write"
        has_written = has_written or could_write(statement)
    return ""


def can_apply(work: Work) -> bool:
    """Whether this proxy, as things stand, would run the session's approved work."""
    login = work.login
    return work.profile.apply_approved and work.setup.applies_for(login.user, login.database)


def only_tends_requests(work: Work) -> bool:
    attempt = work.attempt
    writes = [each for each in attempt.statements if could_write(each)]
    is_listed = attempt.statement_count <= len(attempt.statements)
    return is_listed and not attempt.changed_rows and all(map(tends_request, writes))


def require_named_approval(work: Work, answer: bytes, request: str) -> Exchange:
    """A replay uses its approval, or asks anew because it goes beyond it. It never commits free."""
    wanted = work.block.applies
    if request == wanted and answer in (calls.EXCEEDED, calls.SIMILAR):
        return
    if request == wanted and answer == calls.APPROVED:
        asked = InternalQuery(calls.IS_FIRST_USE, (wanted.encode(),))
        yield [asked]
        if asked.value() == b"t":
            return
    why = "that approval is used, has ended, or is for other work"
    if not work.attempt.changed_rows and answer == calls.FREE:
        why = "it no longer changes any row"
    raise Refused(
        Refusal(
            Rule.NOT_ALLOWED,
            f"This transaction is to apply the request {wanted}, but {why}.",
            f"SELECT * FROM pgguard.approval('{wanted}') gives its status.",
        )
    )
