"""temporary_objects: asks the server whether a name is the session's own, as the plan assumed."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.pins import identifier
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.temporary import as_judged, is_temporary
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Kind, Name, Statement

# Functions see the catalog as it is now, also at REPEATABLE READ.
_LOOK_UP: Final = b"""
    SELECT pg_catalog.starts_with(schema, 'pg_temp'), type, identity
    FROM pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass,
        pg_catalog.to_regclass($1::pg_catalog.text), 0)"""


def before_write(work: Work, statement: Statement) -> Exchange:
    profile = work.profile
    temporary = statement.temporary
    if temporary is None:
        if profile.temporary_objects:
            yield from _verify(work, statement)
    elif profile.search_path and temporary.relation:
        yield from _require_unhidden(work, temporary.relation)


def may_concern(work: Work, statement: Statement) -> bool:
    if statement.temporary is not None:
        return True
    names = work.block.temporary_names
    return any(is_temporary(each) or each.name in names for each in statement.targets)


def _require_unhidden(work: Work, name: str) -> Exchange:
    """pg_temp comes last, so what was meant for the new relation would reach the other."""
    found = _look_up(work, Name("", name))
    yield [found]
    if found.value() == b"f":
        other = work.dialect.decode(found.row(3)[2])
        raise Refused(
            Refusal(
                Rule.NOT_ALLOWED,
                f"The policy pins search_path, so the name {identifier(name)} would go on "
                f"meaning {other}, and not this temporary relation.",
                "Give the temporary one a name of its own.",
                key="search_path",
            )
        )


def _verify(work: Work, statement: Statement) -> Exchange:
    judged = as_judged(statement, work.block.temporary_names)
    pairs = zip(statement.targets, judged.targets, strict=True)
    assumed = [written for written, taken in pairs if is_temporary(taken)]
    if not assumed:
        return
    otherwise = work.rules.permissions.refusal(statement)
    limits_writes = work.profile.write_tables is not None and statement.kind is Kind.WRITE
    if otherwise is None and not limits_writes:
        return
    found = [_look_up(work, name) for name in assumed]
    yield found
    for own in found:
        if own.value() == b"f" and otherwise is not None:
            raise Refused(otherwise)
        if own.value() == b"t" and limits_writes and own.row(2)[1] == b"view":
            raise Refused(wording.through_temporary_view())


def _look_up(work: Work, name: Name) -> InternalQuery:
    spelled = ".".join([identifier(part) for part in (name.schema, name.name) if part])
    return InternalQuery(_LOOK_UP, (work.dialect.encode(spelled),))
