"""temporary_objects: asks the server whether a name is the session's own, as the plan assumed."""

from typing import ClassVar, Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.pins import identifier
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.decide.temporary import as_judged, is_temporary
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Refused, Rounds
from pgguard.session.server.own import Own
from pgguard.sql.facts import Kind, Name, Statement

# Functions see the catalog as it is now, also at REPEATABLE READ.
_LOOK_UP: Final = b"""
    SELECT pg_catalog.starts_with(schema, 'pg_temp'), type, identity
    FROM pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass,
        pg_catalog.to_regclass($1::pg_catalog.text), 0)"""


class TemporaryObjects(Guard):
    order: ClassVar[int] = 3

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        is_pinned_ddl = profile.search_path and "ddl" in profile.allow
        return (
            Coverage.WRITES
            if profile.temporary_objects
            else (Coverage.ON_DEMAND if is_pinned_ddl else Coverage.NONE)
        )

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        profile = self.work.profile
        temporary = statement.temporary
        if temporary is not None:
            is_hidable = profile.search_path and temporary.relation
            return self._require_unhidden(temporary.relation) if is_hidable else None
        return self._verify(statement) if profile.temporary_objects else None

    def _require_unhidden(self, name: str) -> Rounds:
        """pg_temp comes last, so what was meant for the new relation would reach the other."""
        found = self._look_up(Name("", name))
        yield [found]
        if found.value() == b"f":
            other = self.work.dialect.decode(found.row(3)[2])
            raise Refused(
                Refusal(
                    Rule.NOT_ALLOWED,
                    f"The policy pins search_path, so the name {identifier(name)} would go on "
                    f"meaning {other}, and not this temporary relation.",
                    "Give the temporary one a name of its own.",
                    key="search_path",
                )
            )

    def _verify(self, statement: Statement) -> Rounds:
        work = self.work
        judged = as_judged(statement, work.block.temporary_names)
        pairs = zip(statement.targets, judged.targets, strict=True)
        assumed = [written for written, taken in pairs if is_temporary(taken)]
        if not assumed:
            return
        otherwise = work.rules.permissions.refusal(statement)
        limits_writes = work.profile.write_tables is not None and statement.kind is Kind.WRITE
        if otherwise is None and not limits_writes:
            return
        found = [self._look_up(name) for name in assumed]
        yield found
        for own in found:
            if own.value() == b"f" and otherwise is not None:
                raise Refused(otherwise)
            if own.value() == b"t" and limits_writes and own.row(2)[1] == b"view":
                raise Refused(wording.through_temporary_view())

    def _look_up(self, name: Name) -> Own:
        spelled = ".".join([identifier(part) for part in (name.schema, name.name) if part])
        return Own(_LOOK_UP, (self.work.dialect.encode(spelled),))
