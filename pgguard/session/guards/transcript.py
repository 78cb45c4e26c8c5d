"""Keeps the transaction's writes, with their values and scope, as an approver will read them."""

import re
from typing import ClassVar, Final

from pgguard.ledger.approvals import work as stored
from pgguard.ledger.approvals.work import Copy, Ignored, Value, parameter
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.decide.scope import Scope
from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import ColumnGlobs, column_globs
from pgguard.session.client.sources import Source
from pgguard.session.guards.base import WAIT, Guard, Rounds, Work
from pgguard.session.guards.scope import Reading, Scopes
from pgguard.sql.assignments import assigned
from pgguard.sql.facts import Statement
from pgguard.sql.tidying import tidy
from pgguard.wire import values

MAX_WAITING_BYTES: Final = 1 << 20
_ENTRY_BYTES: Final = 500
_PLAIN_SCHEMA: Final = re.compile(r"[a-z_][a-z0-9_]*")


class Entry:
    """A write that waits for the server to tell its scope, and the types of its parameters."""

    def __init__(self, statement: Statement, identity: bytes, reading: Reading) -> None:
        self.statement = statement
        self.identity = identity
        self.reading = reading
        self.text: bytes | None = None
        self.source: Source | None = None
        self.data: Copy | None = None

    def take_data(self, data: bytes) -> None:
        self.data = self.data or Copy()
        self.data.add(data)

    def is_answered(self) -> bool:
        signature = None if self.source is None else self.source.signature
        return not self.reading.own.due and (signature is None or signature.types is not None)


class Template:
    """A text, cut where `approval_ignores` lets it differ."""

    def __init__(self, text: bytes, statement: Statement, ignores: ColumnGlobs) -> None:
        self.text = text
        self.pieces: list[str | Ignored] = []
        self.ignored: dict[int, str] = {}
        position = 0
        tidied = tidy(text)
        if any(ignores.could_match(table.name, tidied) for table in statement.targets):
            constants, self.ignored = assigned(tidied, ignores.match)
            for start, end, column in constants:
                value = Ignored(column, tidied[start:end].decode())
                self.pieces += [tidied[position:start].decode(), value]
                position = end
        self.pieces.append(tidied[position:].decode())


class Transcript(Guard):
    order: ClassVar[int] = 45
    needs: ClassVar[tuple[type[Guard], ...]] = (Scopes,)
    compares_work: ClassVar[bool] = True
    reads_work: ClassVar[bool] = True

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._written = stored.Work()
        self.writes = 0
        self.is_whole = True  # every write's text and values were at hand
        self._waiting: list[Entry] = []
        self._waiting_bytes = 0
        self._saved: dict[int, tuple[stored.Work, int, bool]] = {}
        self._template: Template | None = None

    def before_write(self, statement: Statement, identity: bytes) -> Rounds:
        if self._waiting_bytes > MAX_WAITING_BYTES or self._is_answered():
            yield from self._catch_up()
        reading = self.work.peer(Scopes).latest
        assert reading is not None
        self._waiting.append(Entry(statement, identity, reading))
        self._waiting_bytes += _ENTRY_BYTES
        self.writes += 1

    def on_source(self, source: Source, definition: bytes | None) -> None:
        if source.text is None or source.bind is None or definition is None:
            return
        entry = self._waiting[-1]
        entry.source = source
        entry.text = source.text or definition
        if definition and source.text:
            entry.text = tidy(definition) + b"\n; " + tidy(source.text)
        self._waiting_bytes += len(entry.text) + sum([len(piece) for piece in source.bind])

    def on_data(self, data: bytes) -> None:
        if self._waiting:
            self._waiting[-1].take_data(data)

    def before_savepoint(self, depth: int) -> Rounds:
        yield from self._catch_up()
        self._saved[depth] = (self._written.saved(), self.writes, self.is_whole)

    def after_rollback_to(self, depth: int) -> Rounds | None:
        written, self.writes, self.is_whole = self._saved[depth]
        self._written = written.saved()
        self._waiting = []
        self._waiting_bytes = 0
        return None

    def written(self) -> stored.Work:
        """Ask once all that was sent has been answered."""
        self._enter_waiting()
        return self._written

    def _catch_up(self) -> Rounds:
        if not self._is_answered():
            yield WAIT
        self._enter_waiting()

    def _is_answered(self) -> bool:
        return all(entry.is_answered() for entry in reversed(self._waiting))

    def _enter_waiting(self) -> None:
        for entry in self._waiting:
            self._enter(entry)
        self._waiting = []
        self._waiting_bytes = 0

    def _enter(self, entry: Entry) -> None:
        scope = _flatten(self.work.peer(Scopes).scope_at(entry.reading))
        if entry.source is None or not entry.text:
            self.is_whole = False
            self._written.add_write([entry.identity.hex()], [], scope)
            return
        template = self._template
        if template is None or template.text != entry.text:
            ignores = column_globs(self.work.profile.approval_ignores)
            template = self._template = Template(entry.text, entry.statement, ignores)
        parameters = [
            Ignored(template.ignored[number], value) if number in template.ignored else value
            for number, value in enumerate(_parameters(entry.source), 1)
        ]
        self._written.add_write(template.pieces, parameters, scope)
        if entry.data is not None:
            self._written.add_copy(entry.data, entry.source.codec)


def _parameters(source: Source) -> list[Value]:
    if source.signature is None:
        return []
    formats, given = values.bound(b"".join(source.bind or []))
    each = zip(given, source.signature.types or [], formats, strict=False)  # or it fails
    return [parameter(data, oid, code == 1, source.codec) for data, oid, code in each]


def _flatten(scope: Scope) -> dict[str, str]:
    return {
        name: ", ".join(map(_quoted, value)) if isinstance(value, list) else str(value)
        for name, value in scope.items()
    }


def _quoted(schema: str) -> str:
    return schema if _PLAIN_SCHEMA.fullmatch(schema) else '"' + schema.replace('"', '""') + '"'
