"""Follows the catalog through a transaction, from one picture to the next.

A picture is taken of what each statement found, if that statement could run DDL and did change the
catalog, and a last one at the commit. The difference between two is one statement's doing. DDL that
a trigger or a view runs has no picture ahead of it, and is judged by what it left.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

from pgguard.evidence.answers import Column, Lock, Picture, Relation
from pgguard.evidence.model import Loss
from pgguard.sql.facts import ANY_COLUMN, Name, Statement

_VARCHAR: Final = 1043
_DROPPED: Final = {"r": "table", "p": "table", "m": "materialized view"}
_UNFOLLOWED: Final = "in a way that pgguard could not follow"
NO_COPY: Final = "pgguard made no copy"


@dataclass(frozen=True)
class Hints:
    """What a statement's text adds, where a rewrite of a table has covered the tracks."""

    runs_code: bool = True
    may_truncate: bool = True
    recomputes: tuple[str, ...] = (ANY_COLUMN,)
    # For a TRUNCATE, by oid: whether each table that it reaches was empty.
    was_empty: dict[int, bool] = field(default_factory=dict)
    number: int = 0  # of the statement, among those of its transaction that have a picture
    truncates: bool = False  # it is a TRUNCATE
    alters: Name | None = None  # the table of an ALTER TABLE

    @classmethod
    def of(cls, statement: Statement, was_empty: dict[int, bool], number: int) -> "Hints":
        hints = cls._by_text(statement, was_empty)
        alters = (
            statement.targets[0]
            if statement.command == "ALTER TABLE" and statement.targets
            else None
        )
        return replace(hints, number=number, truncates=statement.truncates, alters=alters)

    def on(self, relation: Relation) -> "Hints":
        """Postgres lets no function that an ALTER TABLE calls alter or truncate the same table."""
        named = self.alters
        if named is None or not any(
            each.name == named.name and named.schema in ("", each.schema)
            for each in relation.names()
        ):
            return self
        return replace(self, runs_code=False)

    @classmethod
    def _by_text(cls, statement: Statement, was_empty: dict[int, bool]) -> "Hints":
        if statement.command == "DO":
            return cls(True, statement.may_truncate, statement.recomputes)
        if statement.defines and not statement.functions:
            return cls(False, False, statement.recomputes, was_empty)
        return cls(True, False, statement.recomputes) if statement.defines else cls()


@dataclass(frozen=True)
class History:
    """What has become of a relation that was there before the transaction."""

    first: Relation
    last: Relation
    is_touched: bool = False  # it may have been altered
    is_gone: bool = False
    is_replaced: bool = False  # it has another file
    is_truncated: bool = False
    may_be_truncated: bool = False  # unless it still holds more rows than the transaction inserted
    is_unfollowed: bool = False
    retyped: frozenset[int] = frozenset()
    events: tuple[tuple[int, int], ...] = ()  # as in `Loss`

    def then(self, now: Relation, is_rewritten: bool, hints: Hints) -> "History":
        was = self.last
        is_replaced = self.is_replaced or now.file != was.file
        is_truncated = may_be_truncated = False
        if now.oid in hints.was_empty:
            is_truncated = not hints.was_empty[now.oid]
        elif now.kind == "r" and is_replaced:
            is_moved = now.tablespace != was.tablespace
            is_truncated = now.file != was.file and not (is_rewritten or is_moved)
            may_be_truncated = hints.runs_code and (hints.may_truncate or self.first.had_rows)
        # Since 15.20, a change of type also renews the catalog's rows of the later columns.
        shown = [n for n, old in was.columns.items() if _shows_retyping(old, now.columns, hints)]
        quiet = hints if ANY_COLUMN in hints.recomputes else replace(hints, runs_code=False)
        retyped = [
            number
            for number, old in was.columns.items()
            if number <= self.first.last_column and number in now.columns
            for known in [quiet if number > min(shown, default=number) else hints]
            if _is_retyped(old, now.columns[number], is_rewritten, known)
        ]
        dropped = [
            number
            for number, old in was.columns.items()
            if number <= self.first.last_column and not old.is_dropped
            if now.columns.get(number, old).is_dropped
        ]
        # Once it has been emptied, it holds only the transaction's own rows.
        is_first = (is_truncated or may_be_truncated) and all(each[1] for each in self.events)
        lost = retyped + dropped + [0] * is_first
        return replace(
            self,
            last=now,
            events=self.events + tuple([(hints.number, number) for number in lost]),
            is_replaced=is_replaced,
            is_truncated=self.is_truncated or is_truncated,
            may_be_truncated=self.may_be_truncated or may_be_truncated,
            retyped=self.retyped.union(retyped),
        )

    def is_redefined(self) -> bool:
        return self.is_gone or bool(self.retyped) or _shape(self.first) != _shape(self.last)

    def added_columns(self) -> set[str]:
        added = self.last.columns.values()
        return {each.bare_name for each in added if each.number > self.first.last_column}

    def losses(self, is_truncated: bool) -> Iterator[Loss]:
        first = self.first
        if self.is_gone:
            if first.kind in _DROPPED:
                yield self._loss(f"drop {_DROPPED[first.kind]} {first.name}")
            return
        if is_truncated:
            truncation = self._loss(f"truncate {first.name}")
            truncation.is_truncation = True
            yield truncation
        if self.is_unfollowed:
            yield self._loss(f"alter {first.name} {_UNFOLLOWED}")
        for words in first.protections:
            if words not in self.last.protections:
                yield Loss(f"{words} {first.name}", first.oid)
        for number, old in first.columns.items() if first.kind != "f" else ():
            new = self.last.columns.get(number, old)
            if new.is_dropped and not old.is_dropped:
                yield self._loss(f"drop column {first.name}.{old.name}", old)
            elif number in self.retyped:
                yield self._loss(f"change the type of column {first.name}.{old.name}", old)

    def _loss(self, words: str, column: Column | None = None) -> Loss:
        first = self.first
        loss = Loss(words, first.oid)
        loss.table, loss.count, loss.why_lost = first.name, first.rows, NO_COPY
        loss.subject = f"the rows of {first.name}"
        number = 0 if column is None else column.number
        if not self.is_unfollowed:
            loss.events = [each for each in self.events if self.is_gone or each[1] == number]
        if column is not None:
            loss.column, loss.subject = column.number, f"the values of {first.name}.{column.name}"
        return loss


def _shows_retyping(old: Column, columns: dict[int, Column], hints: Hints) -> bool:
    new = columns.get(old.number, old)
    differs = (old.type, old.modifier) != (new.type, new.modifier)
    return not new.is_dropped and (differs or old.bare_name in hints.recomputes)


def _is_retyped(old: Column, new: Column, is_rewritten: bool, hints: Hints) -> bool:
    """With the same type and no rewrite, as for a longer varchar, no value has changed."""
    if new.is_dropped:
        return False
    if old.type != new.type:
        return True
    if not is_rewritten:
        return False
    if old.bare_name in hints.recomputes:
        return True
    if old.modifier != new.modifier:
        is_longer = old.type == _VARCHAR and (new.modifier < 0 or 0 <= old.modifier < new.modifier)
        return not is_longer or ANY_COLUMN in hints.recomputes
    if old.version == new.version or not hints.runs_code:
        return False
    return ANY_COLUMN in hints.recomputes or old.traits == new.traits


def _shape(relation: Relation) -> tuple[object, ...]:
    columns = frozenset([(each.name, each.type) for each in relation.columns.values()])
    return relation.name, columns, relation.names()


@dataclass(frozen=True)
class Catalog:
    """Never changed, so that a savepoint can keep one."""

    created: int  # the backend's count of new rows in pg_class, as of the latest picture
    hints: Hints = field(default_factory=Hints)  # of the statement that followed that picture
    histories: dict[int, History] = field(default_factory=dict)
    new: dict[int, Relation] = field(default_factory=dict)  # lasting, and the transaction's own
    settled: frozenset[int] = frozenset()  # new, temporary or gone: no picture need show them again
    seen: frozenset[int] = frozenset()
    has_unknown_drop: bool = False
    last_schema: int = 0
    former_schemas: dict[str, str] = field(default_factory=dict)  # by today's name
    dropped_schemas: tuple[str, ...] = ()
    has_other_ddl: bool = False  # than TRUNCATE

    def then(self, picture: Picture, hints: Hints) -> "Catalog":
        """`hints` are those of the statement that ran right after the picture's snapshot."""
        relations = picture.by_oid()
        seen = self.seen.union([lock.oid for lock in picture.locked])
        histories, new, settled = dict(self.histories), dict(self.new), set(self.settled)
        born = vanished = 0
        for lock in picture.locked:
            oid, relation = lock.oid, relations.get(lock.oid)
            is_own = relation is not None and relation.creator in picture.own
            if oid not in self.seen:
                born += is_own or (relation is None and not lock.is_gone)
                vanished += relation is None and lock.is_gone
            if oid in histories:
                histories[oid] = self._follow(histories[oid], relation, lock, seen)
            elif relation is None:
                pass
            elif relation.is_temporary or relation.schema == "pgguard":
                settled.add(oid)
            elif is_own or oid in new:
                new[oid] = relation
                settled.add(oid)
            else:
                histories[oid] = _first_sight(relation, lock, picture.own)
            if lock.is_gone and oid in histories and oid not in self.settled:
                events = (*histories[oid].events, (hints.number, 0))
                histories[oid] = replace(histories[oid], events=events)
            if lock.is_gone:
                new.pop(oid, None)
                settled.add(oid)
        # More have vanished than the transaction can have made and dropped again.
        has_unknown_drop = vanished > max(0, picture.created - self.created - born)
        following = replace(
            self,
            created=picture.created,
            hints=hints,
            histories=histories,
            new=new,
            settled=frozenset(settled),
            seen=seen,
            has_unknown_drop=self.has_unknown_drop or has_unknown_drop,
            has_other_ddl=self.has_other_ddl or (hints.number > 0 and not hints.truncates),
            last_schema=self.last_schema or picture.last_schema,
        )
        return following._with_schemas(picture)

    def _follow(
        self, history: History, now: Relation | None, lock: Lock, seen: frozenset[int]
    ) -> History:
        if now is not None:
            # A rewrite builds a new table and takes over its file, which is named for that table.
            is_rewritten = now.file != history.last.file and now.file in seen
            history = history.then(now, is_rewritten, self.hints.on(history.last))
        is_touched = history.is_touched or lock.is_strong or history.last != history.first
        return replace(history, is_touched=is_touched, is_gone=lock.is_gone)

    def _with_schemas(self, picture: Picture) -> "Catalog":
        former, dropped = dict(self.former_schemas), list(self.dropped_schemas)
        for schema in picture.schemas:
            if schema.now is not None:
                former[schema.now] = former.get(schema.bare_name, schema.bare_name)
            elif schema.version not in picture.own or schema.oid <= self.last_schema:
                dropped.append(schema.name)
        return replace(self, former_schemas=former, dropped_schemas=tuple(dropped))

    def altered(self) -> list[int]:
        return [*self.new, *[oid for oid, each in self.histories.items() if each.is_touched]]

    def has_only_truncated(self, tables: set[int]) -> bool:
        """Whether all that it did to the catalog was to truncate these."""
        if self.has_other_ddl or self.new or self.has_unknown_drop or self.dropped_schemas:
            return False
        return not any(
            each.is_redefined() or each.is_unfollowed or each.may_be_truncated
            or each.first.protections != each.last.protections
            or (oid not in tables and each.first.kind in "rf" and each.is_touched)
            for oid, each in self.histories.items()
        )  # fmt: skip

    def suspects(self) -> list[int]:
        """The tables of which only their rows can tell whether they were truncated."""
        return [
            oid
            for oid, each in self.histories.items()
            if each.may_be_truncated and not (each.is_truncated or each.is_gone)
        ]

    def losses(self, outlasted: set[int]) -> list[Loss]:
        """`outlasted` are the suspects that still hold rows from before the transaction."""
        truncated = set(self.suspects()) - outlasted
        found = [
            loss
            for oid, each in self.histories.items()
            for loss in each.losses(each.is_truncated or oid in truncated)
        ]
        if self.has_unknown_drop:
            unknown = Loss(f"drop a relation {_UNFOLLOWED}")
            unknown.subject, unknown.why_lost = "whatever a dropped relation held", NO_COPY
            found.append(unknown)
        schemas = [Loss(f"drop schema {name}") for name in sorted(set(self.dropped_schemas))]
        return schemas + sorted(found, key=lambda loss: loss.words)

    def former_names(self, oid: int, name: Name) -> set[Name]:
        history = self.histories.get(oid)
        names = {name} if history is None else {name, *history.first.names()}
        schemas = self.former_schemas
        return names | {Name(schemas[n.schema], n.name) for n in names if n.schema in schemas}


def _first_sight(relation: Relation, lock: Lock, own: set[str]) -> History:
    """Rows that are already the transaction's own show DDL that no picture came ahead of."""
    is_altered = relation.version in own
    has_own_column = any(each.version in own for each in relation.columns.values())
    may_be_truncated = lock.is_exclusive and is_altered and relation.kind == "r"
    return History(
        relation,
        relation,
        events=((0, 0),) if may_be_truncated else (),
        is_touched=lock.is_strong or is_altered or has_own_column,
        is_gone=lock.is_gone,
        may_be_truncated=may_be_truncated,
        is_unfollowed=lock.is_exclusive and has_own_column,
    )
