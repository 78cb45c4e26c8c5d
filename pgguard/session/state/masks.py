"""What a session knows of the tables that its profile masks, and how sure of it it is."""

from typing import Final

from pgguard.masking.catalog import MASK_IN_DATA
from pgguard.masking.patterns import Patterns, patterns_of
from pgguard.policy.decide.rules import Rules
from pgguard.session.state.queue import Run
from pgguard.sql.facts import Control, Kind, Name, Naming, Statement
from pgguard.sql.masking.rewritten import Rewrites
from pgguard.sql.masking.tables import Table

MAX_NAMES_KEPT: Final = 2048
_LONGEST_MASK: Final = 40
_REWRITTEN_KINDS: Final = (Kind.READ, Kind.WRITE)
_HOLDS_A_QUERY: Final = ("CREATE TABLE AS", "SELECT INTO", "CREATE MATERIALIZED", "EXPLAIN", "COPY")


class CopyWatch:
    """Looks for masks in the data of a COPY FROM, which no SQL can test without the privilege."""

    def __init__(self) -> None:
        self.has_seen_a_mask = False
        self._tail = b""

    def see(self, data: bytes) -> None:
        joined = self._tail + data
        self.has_seen_a_mask = self.has_seen_a_mask or MASK_IN_DATA.search(joined) is not None
        self._tail = joined[-_LONGEST_MASK:]


class Masks:
    def __init__(self, patterns: Patterns) -> None:
        self.patterns = patterns
        self.tables: dict[Name, Table | None] = {}
        self.rewrites = Rewrites()
        self._stamps: dict[Name, bytes | None] = {}
        self._confirmed: dict[str, int] = {}  # the attempt in which each stamp was last compared
        self._is_plain: dict[str, bool] = {}
        self._names_moved = False  # in this transaction, so its end may move them back
        self.copy: CopyWatch | None = None
        self.trial: Run | None = None  # is sent again if its rewrite proves to be outdated

    def concerns(self, statement: Statement) -> bool:
        """Whether it may use a masked table. For any other, this is all that masking costs."""
        for table in (statement.body or statement).tables:
            is_plain = self._is_plain.get(_key(table))
            if is_plain is None:
                is_plain = not self.patterns.may_cover(table.schema, table.name)
                self._remember(table, is_plain)
            if not is_plain:
                return _is_rewritten(statement.body or statement)
        return False

    def _remember(self, name: Name, is_plain: bool) -> None:
        if len(self._is_plain) >= MAX_NAMES_KEPT:
            self._is_plain.clear()
        self._is_plain[_key(name)] = is_plain

    def note_statement(self, statement: Statement) -> None:
        self.copy = CopyWatch() if statement.copies_in and self.concerns(statement) else None
        if statement.plain:
            return
        moves = bool(statement.settings) or statement.may_commit or statement.kind is Kind.DDL
        if moves or (self._names_moved and statement.control is not Control.NONE):
            self._confirmed.clear()
            self._is_plain.clear()
            ends = statement.control is Control.COMMIT or statement.control is Control.ROLLBACK
            self._names_moved = not ends

    def set_trial(self, run: Run | None) -> None:
        self.trial = run

    def knows(self, names: tuple[Name, ...]) -> bool:
        return all(each in self.tables for each in names)

    def trusts(self, names: tuple[Name, ...]) -> bool:
        """They are known, and nothing that this session did can have changed what they mean."""
        return all(_key(each) in self._confirmed for each in names)

    def confirmed_in(self, names: tuple[Name, ...], attempt: int) -> bool:
        return all(self._confirmed.get(_key(each)) == attempt for each in names)

    def confirm(self, names: tuple[Name, ...], stamps: list[bytes | None], attempt: int) -> bool:
        if [self._stamps.get(each) for each in names] != stamps:
            return False
        for name in names:
            self._confirmed[_key(name)] = attempt
            table = self.tables[name]
            if table is not None:
                self._remember(name, not table.is_masked)
        return True

    def learn(
        self, names: tuple[Name, ...], stamps: list[bytes | None], tables: list[Table | None]
    ) -> None:
        if len(self.tables) >= MAX_NAMES_KEPT:
            self.forget()
        for index, name in enumerate(names):
            if self.tables.get(name, tables[index]) != tables[index]:
                self.rewrites.clear()
            self.tables[name] = tables[index]
            self._stamps[name] = stamps[index]

    def forget(self) -> None:
        self.tables.clear()
        self.rewrites.clear()
        self._stamps.clear()
        self._confirmed.clear()
        self._is_plain.clear()

    def masked_among(self, names: tuple[Name, ...]) -> list[Table]:
        tables = [self.tables.get(each) for each in names]
        return [each for each in tables if each is not None and each.is_masked]


def enforced_masks(rules: Rules) -> tuple[str, ...]:
    return rules.profile.mask if rules.enforcing else ()


def masks_for(rules: Rules) -> Masks | None:
    mask = enforced_masks(rules)
    return Masks(patterns_of(mask, rules.profile.mask_lookup)) if mask else None


def _key(name: Name) -> str:
    return f"{name.schema}\0{name.name}" if name.schema else name.name


def _is_rewritten(statement: Statement) -> bool:
    if statement.inert or statement.naming is Naming.FETCH:
        return False
    return statement.kind in _REWRITTEN_KINDS or statement.command.startswith(_HOLDS_A_QUERY)
