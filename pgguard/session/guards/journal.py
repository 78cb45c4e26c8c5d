"""journal = true: what the journal's record of a transaction says, and when there can be none."""

from typing import Final

import msgspec

from pgguard.evidence.catalog import Catalog
from pgguard.evidence.model import Evidence, Precision
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.schema import calls
from pgguard.session.guards.work import Work
from pgguard.session.state.internal import InternalQuery
from pgguard.sql.facts import Kind, Statement

# The catalog's pictures show these, unless they concern what is temporary, which does not matter.
_RELATIONS: Final = ("TABLE", "VIEW", "INDEX", "SEQUENCE", "TRUNCATE", "SELECT INTO")
MAX_STATEMENTS: Final = 20
_ENCODE: Final = msgspec.json.Encoder().encode


def defines_more_than_relations(statement: Statement) -> bool:
    is_definition = statement.kind is Kind.DDL or statement.kind is Kind.ADMIN
    if not is_definition or statement.may_commit or statement.temporary is not None:
        return False
    if statement.command == "ALTER SEQUENCE":
        return True
    return not any(word in statement.command for word in _RELATIONS)


def counts_by_oid(evidence: Evidence) -> bytes:
    """For pgguard.seal(): each recorded table's net rows, and whether its images can be read."""
    encoded: bytes = _ENCODE(
        [
            (t.oid, (t.inserted, t.updated, t.deleted), t.precision is not Precision.EXACT)
            for t in evidence.tables
            if t.is_watched and not t.dropped
        ]
    )
    return encoded


def statements_of(work: Work) -> bytes:
    """For pgguard.seal(). Their values are left out, since a reader may not see them all."""
    times: dict[str, int] = {}
    for write in work.attempt.writes:
        text = write.statement.redacted
        if text in times or len(times) < MAX_STATEMENTS:
            times[text] = times.get(text, 0) + 1
    encoded: bytes = _ENCODE(list(times.items()))
    return encoded if work.dialect.codec == "utf-8" else work.dialect.encode(encoded.decode())


def follow_ddl(catalog: Catalog) -> InternalQuery | None:
    """Leaves out a table that has lost a protection, which may be the journal's own trigger."""
    oids = [oid for oid, each in catalog.new.items() if each.kind in "rp"]
    for oid, each in catalog.histories.items():
        is_intact = set(each.first.protections) <= set(each.last.protections)
        if each.is_touched and each.last.kind in "rp" and is_intact and not each.is_gone:
            oids.append(oid)
    if not oids:
        return None
    listed = b"{%b}" % b",".join([b"%d" % oid for oid in oids])
    return InternalQuery(calls.FOLLOW_DDL, (listed,), awaited=False, shows_notices=True)


def unwatched(evidence: Evidence) -> str:
    """The name of a table that it wrote to and that could be watched, if there is one."""
    for t in evidence.tables:
        is_exempt = t.is_ignored or t.is_new or t.is_foreign or t.dropped
        if t.rows and not t.is_watched and not is_exempt:
            return t.name
    return ""


def unrecorded(fault: str) -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        f"This transaction {fault}, and the policy has every write recorded.",
        "Send the whole unit again without that. If a function of the database does it, stop "
        "and tell an operator.",
    )
