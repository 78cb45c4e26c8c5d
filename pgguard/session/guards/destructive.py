"""destructive: finds what a transaction destroys, and refuses it or leaves it to `approval`."""

import json
from typing import ClassVar, Final

from pgguard.ledger import catalog
from pgguard.ledger.catalog import Target
from pgguard.policy.decide import wording
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import LAST, Guard, Refused, Rounds, Work
from pgguard.session.guards.objects import Objects
from pgguard.session.server.own import Own
from pgguard.sql.facts import Name, Statement, Sweep

MAX_SWEEPS: Final = 10_000


class Destructive(Guard):
    order: ClassVar[int] = 25
    needs: ClassVar[tuple[type[Guard], ...]] = (Objects,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        is_off = profile.destructive == "allow" or profile.read_only
        return Coverage.NONE if is_off else Coverage.ALL

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._refuses = work.profile.destructive == "refuse"
        self._sweeps: list[tuple[Sweep, Own]] = []
        self._sweeps_at: dict[int, tuple[list[tuple[Sweep, Own]], int]] = {}
        self._resolved: set[tuple[Sweep, int]] = set()  # while names surely mean what they did

    def before_write(self, statement: Statement, identity: bytes) -> Rounds:
        if not statement.plain:
            self._resolved.clear()
        changes = self.work.settings.changes
        sweeps = [each for each in statement.sweeps if (each, changes) not in self._resolved]
        if sweeps and self.work.rules.is_exempt(statement):  # such as Knex's lock, of one row
            sweeps = [each for each in sweeps if each.verb != "update"]
        self._resolved.update([(each, changes) for each in sweeps])
        asked = [(each, self._resolve(each.table, each.columns)) for each in sweeps]
        self._sweeps += asked
        if len(self._sweeps) > MAX_SWEEPS:
            remedy = "Give them a WHERE, or send fewer in one transaction."
            raise Refused(wording.too_many("statements with no WHERE", MAX_SWEEPS, remedy))
        named = [(f"{sweep.verb} every row of", own) for sweep, own in asked]
        if self._refuses and (statement.truncates or statement.command == "DROP TABLE"):
            verb = "truncate" if statement.truncates else "drop table"
            named += [(verb, self._resolve(table, ())) for table in statement.targets]
        if named:
            yield [own for _, own in named]
        # What is sure to be refused at COMMIT need not run, or take its locks.
        for verb, own in named if self._refuses else []:
            target = self._target(own)
            if target is not None and not (target.is_temporary or target.is_locked):
                raise Refused(wording.destructive([f"{verb} {target.name}"]))

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._sweeps_at[depth] = (self._sweeps, len(self._sweeps))
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        sweeps, count = self._sweeps_at[depth]
        self._sweeps = sweeps[:count]
        self._resolved.clear()
        return None

    def before_commit(self) -> Rounds:
        if self._refuses:
            yield LAST
            if destroyed := self.destroyed():
                raise Refused(wording.destructive(destroyed))

    def destroyed(self) -> list[str]:
        """Such as "drop table public.old". Known once `Objects` is done."""
        objects = self.work.peer(Objects)
        found = [f"drop schema {name}" for name in sorted(objects.earlier.dropped_schemas)]
        found += sorted([loss for each in objects.reshapings for loss in each.losses])
        for sweep, own in self._sweeps:
            target = self._target(own)
            if target is None or not objects.earlier.has_created(target):
                found.append(f"{sweep.verb} every row of {target.name if target else sweep.table}")
        return list(dict.fromkeys(found))

    def _resolve(self, table: Name, columns: tuple[str, ...]) -> Own:
        parts = [part.replace('"', '""') for part in (table.schema, table.name) if part]
        name = ".".join([f'"{part}"' for part in parts])
        values = (name, json.dumps(columns, ensure_ascii=False))
        parameters = tuple([self.work.dialect.encode(value) for value in values])
        return Own(catalog.RESOLVE, parameters, awaited=self._refuses)

    def _target(self, own: Own) -> Target | None:
        return Target(*json.loads(self.work.dialect.decode(own.value()))) if own.rows else None
