"""Keeps the transaction's writes, with their values and scope, as an approver will read them."""

import re
from typing import Final

from pgguard.policy.decide.scope import Scope
from pgguard.policy.file.patterns import ColumnGlobs, column_globs
from pgguard.schema import stored_work as stored
from pgguard.schema.stored_work import COPY_BYTES_SHOWN, Copy, Ignored, Value, parameter
from pgguard.session.guards.scope import Reading
from pgguard.session.guards.work import Work
from pgguard.session.state.sources import Source
from pgguard.sql.assignments import assigned
from pgguard.sql.facts import Statement
from pgguard.sql.tidying import tidy
from pgguard.wire import values

MAX_WAITING_BYTES: Final = 1 << 20
_ENTRY_BYTES: Final = 500
_PLAIN_SCHEMA: Final = re.compile(r"[a-z_][a-z0-9_]*")


class Entry:
    """A write that waits for the server to tell its scope, and the types of its parameters."""

    def __init__(
        self, statement: Statement, identity: bytes, reading: Reading, earlier: "Entry | None"
    ) -> None:
        self.statement = statement
        self.identity = identity
        self.reading = reading
        self.earlier = earlier
        self.text: bytes | None = None
        self.source: Source | None = None
        self.data: Copy | None = None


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


class Transcript:
    """Most work is never shown to anyone, so entries wait until they are wanted, or are many."""

    def __init__(self) -> None:
        self.writes = 0
        self.is_whole = True  # every write's text and values were at hand
        self.writes_before_read = 0  # before the first read that followed one, if any did
        self._written: stored.StoredWork | None = None
        self._latest: Entry | None = None
        self._waiting_bytes = 0

    def copy(self) -> "Transcript":
        copy = Transcript()
        copy.writes, copy.is_whole = self.writes, self.is_whole
        copy.writes_before_read = self.writes_before_read
        copy._written = None if self._written is None else self._written.saved()
        copy._latest, copy._waiting_bytes = self._latest, self._waiting_bytes
        return copy

    def is_full(self) -> bool:
        return self._waiting_bytes > MAX_WAITING_BYTES

    def add_write(self, statement: Statement, identity: bytes, reading: Reading) -> None:
        self._latest = Entry(statement, identity, reading, self._latest)
        self._waiting_bytes += _ENTRY_BYTES
        self.writes += 1

    def note_read(self) -> None:
        self.writes_before_read = self.writes_before_read or self.writes

    def add_source(self, source: Source, definition: bytes | None) -> None:
        """For EXECUTE, `definition` is the text of what it runs."""
        entry = self._latest
        if entry is None or source.text is None or source.bind is None or definition is None:
            return
        text = source.text or definition
        if definition and source.text:
            text = tidy(definition) + b"\n; " + tidy(source.text)
        entry.source, entry.text = source, text
        self._waiting_bytes += len(text) + sum([len(piece) for piece in source.bind])

    def add_data(self, data: bytes) -> None:
        entry = self._latest
        if entry is not None:
            if entry.data is None:
                entry.data = Copy()
                self._waiting_bytes += COPY_BYTES_SHOWN
            entry.data.add(data)

    def written(self, work: Work) -> stored.StoredWork:
        """Ask once all that was sent has been answered."""
        written = self._written = self._written or stored.StoredWork()
        waiting: list[Entry] = []
        while self._latest is not None:
            waiting.append(self._latest)
            self._latest = self._latest.earlier
        self._waiting_bytes = 0
        ignores = column_globs(work.profile.approval_ignores)
        template: Template | None = None
        for entry in reversed(waiting):
            scope = _flatten(entry.reading.fold(work.dialect).scope)
            if entry.source is None or not entry.text:
                self.is_whole = False
                written.add_write([entry.identity.hex()], [], scope)
                continue
            if template is None or template.text != entry.text:
                template = Template(entry.text, entry.statement, ignores)
            parameters = [
                Ignored(template.ignored[number], value) if number in template.ignored else value
                for number, value in enumerate(_parameters(entry.source), 1)
            ]
            written.add_write(template.pieces, parameters, scope)
            if entry.data is not None:
                written.add_copy(entry.data, entry.source.codec)
        return written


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
