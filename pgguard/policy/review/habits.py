"""What each role was seen to do, gathered from audit logs for `policy suggest`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Final

from pgguard.policy.decide.block import ends_transaction, is_write
from pgguard.policy.decide.frameworks import framework_of
from pgguard.policy.decide.temporary import as_judged, is_temporary
from pgguard.policy.review.traffic import Seen, Sizes
from pgguard.sql.facts import Control, Kind, Name, Statement

MAX_ROLES: Final = 1000
MAX_NAMES: Final = 20_000
MAX_LISTED: Final = 50
OTHERS: Final = "others"


class TooManyRolesError(Exception):
    """A policy holds no more profiles."""


@dataclass
class Habits:
    attempts: int = 0
    databases: set[str] = field(default_factory=set)
    kinds: set[str] = field(default_factory=set)
    read: set[Name] = field(default_factory=set)
    written: set[Name] = field(default_factory=set)
    called: set[Name] = field(default_factory=set)
    too_many_names: bool = False
    # Tables that a known framework writes outside any transaction.
    framework_state: dict[Name, str] = field(default_factory=dict)
    temporary_objects: bool = False
    temporary_names: frozenset[str] = frozenset()
    two_phase: bool = False
    may_write: Counter[str] = field(default_factory=Counter)  # reads that need a writing profile
    hiding: Counter[str] = field(default_factory=Counter)
    # For a person to decide.
    lone_writes: Counter[str] = field(default_factory=Counter)
    lone_calls: Counter[str] = field(default_factory=Counter)
    destructive: Counter[str] = field(default_factory=Counter)
    phantoms: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    largest: Sizes = field(default_factory=Sizes)
    longest_seconds: float = 0
    cascades_unseen: bool = False

    def learn(self, seen: Seen) -> None:
        self.attempts += 1
        if len(self.databases) < MAX_NAMES:
            self.databases.add(seen.agent.database)
        if seen.result == "refused":
            for rule in seen.rules:
                _tally(self.refused, rule)
            return
        self.phantoms += "phantom_transaction" in seen.rules
        statements = seen.shape.statements
        if seen.sqlstate.startswith("42"):  # a misspelt name, or one that the role may not use
            statements = statements[:-1]
        in_block = seen.in_transaction
        for statement in statements:
            self._learn_statement(statement, in_block or seen.has_key)
            if statement.control is Control.BEGIN or ends_transaction(statement):
                in_block = statement.control is Control.BEGIN or statement.chain
        if seen.result == "succeeded" and not any(map(_is_destructive, statements)):
            self._learn_sizes(seen)

    def _learn_statement(self, statement: Statement, is_whole: bool) -> None:
        if statement.body is not None:
            self._learn_statement(statement.body, True)
        if statement.temporary is not None:
            self.temporary_objects = True
            if statement.temporary.relation and len(self.temporary_names) < MAX_NAMES:
                self.temporary_names |= {statement.temporary.relation}
        statement = as_judged(statement, self.temporary_names)
        if _is_destructive(statement):
            _tally(self.destructive, statement.destroys or f"{_subject(statement)} with no WHERE")
            return
        if statement.kind not in (Kind.TRANSACTION, Kind.SESSION):
            self.kinds.add(statement.kind.value)
        self.two_phase |= statement.two_phase
        # Postgres asks for the UPDATE privilege to lock a row.
        takes_all = statement.locks_rows or statement.command.startswith("ALTER")
        changed = statement.tables if takes_all else statement.targets
        self._learn_names(statement.tables, changed)
        if len(self.called) < MAX_NAMES:
            self.called.update(statement.functions)
        if statement.hides_sql:
            _tally(self.hiding, statement.hides_sql)
        if is_write(statement) and not is_whole and not statement.standalone:
            self._learn_lone_write(statement)
        elif statement.may_write and not is_whole:
            _tally(self.lone_calls, _subject(statement))
        if not is_write(statement) and statement.kind is not Kind.MAINTENANCE:
            if cause := statement.escapes_read_only or "FOR UPDATE" * statement.locks_rows:
                _tally(self.may_write, cause)
            elif statement.may_write and is_whole:
                _tally(self.may_write, _subject(statement))

    def _learn_lone_write(self, statement: Statement) -> None:
        owners = {table: framework_of(table.name) for table in statement.tables}
        if owners and all(o is not None and o.key == "autocommit_tables" for o in owners.values()):
            self.framework_state |= {table: o.name for table, o in owners.items() if o is not None}
        else:
            _tally(self.lone_writes, _subject(statement))

    def _learn_names(self, read: Iterable[Name], written: Iterable[Name]) -> None:
        if len(self.read) >= MAX_NAMES:
            self.too_many_names = True
        else:
            self.read.update(filterfalse(is_temporary, read))
            self.written.update(filterfalse(is_temporary, written))

    def _learn_sizes(self, seen: Seen) -> None:
        for name in Sizes.__struct_fields__:
            setattr(self.largest, name, max(getattr(self.largest, name), getattr(seen.sizes, name)))
        self.longest_seconds = max(self.longest_seconds, seen.seconds)
        self.cascades_unseen |= seen.sizes.rows_written > 0 and not seen.counts_cascades


def gather(traffic: Iterable[Seen]) -> dict[str, Habits]:
    roles: dict[str, Habits] = {}
    for seen in traffic:
        user = seen.agent.user
        if user not in roles:
            if len(roles) == MAX_ROLES:
                raise TooManyRolesError(f"the logs hold more than {MAX_ROLES:,} roles: split them")
            roles[user] = Habits()
        roles[user].learn(seen)
    return roles


def _is_destructive(statement: Statement) -> bool:
    is_own = bool(statement.targets) and all(map(is_temporary, statement.targets))
    return bool(statement.destroys or statement.missing_where) and not is_own


def _subject(statement: Statement) -> str:
    names = statement.targets or statement.functions
    return " ".join([statement.command, ", ".join(map(str, names[:3]))]).strip()


def _tally(counts: Counter[str], what: str) -> None:
    counts[what if what in counts or len(counts) < MAX_LISTED else OTHERS] += 1
