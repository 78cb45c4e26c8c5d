"""Reads audit logs as the attempts that they record, in constant memory."""

import gzip
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import IO, Final

import msgspec

from pgguard.policy.decide.block import ends_transaction
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Control, Dialect, Statement
from pgguard.sql.outline import from_outline

MAX_LINE_BYTES: Final = 16 << 20
PROGRESS_LINES: Final = 50_000
_CACHED: Final = 4096
_CACHED_BYTES: Final = 8192
_CONSTANT: Final = re.compile(r"\?")


class UnreadableLogError(Exception):
    """The message names the file and the cause."""


class Agent(msgspec.Struct, frozen=True):
    user: str
    database: str
    application_name: str = ""


class _Write(msgspec.Struct):
    rows: int | None = None


class _Receipt(msgspec.Struct):
    writes: list[_Write] = []
    rows_changed: int | None = None
    key_sha256: str | None = None


class Sizes(msgspec.Struct):
    rows_written: int = 0
    largest_result: int = 0
    longest_statement_ms: float = 0
    longest_pause_ms: float = 0


class _Breach(msgspec.Struct):
    rule: str


class _Line(msgspec.Struct):
    version: int
    type: str
    agent: Agent | None = None
    result: str = ""
    outcome: str = ""
    rule: str | None = None
    sqlstate: str | None = None
    duration_ms: float = 0
    sql: list[str] = []
    statements: int = 0
    receipt: _Receipt | None = None
    lines_dropped: int = 0
    # The first release wrote none of these.
    facts: msgspec.Raw = msgspec.Raw()
    facts_omitted: bool = False
    in_transaction: bool = False
    breaches: list[_Breach] = []
    sizes: Sizes | None = None


@dataclass(frozen=True, eq=False)
class Shape:
    """An attempt's statements. Attempts that repeat them mostly get the very same object."""

    statements: tuple[Statement, ...]
    is_partial: bool = False


@dataclass(slots=True)
class Seen:
    """One attempt."""

    agent: Agent
    shape: Shape
    in_transaction: bool  # before its first statement
    result: str
    outcome: str
    sqlstate: str
    rules: set[str]  # that refused it, or would have
    has_key: bool
    seconds: float
    sizes: Sizes
    counts_cascades: bool
    sql: list[str]


class Traffic:
    def __init__(self, paths: Sequence[str], progress: Callable[[int], None]) -> None:
        self._paths = paths
        self._progress = progress
        self._lines = 0
        self.attempts = 0
        self._without_facts = 0
        self._partial = 0
        self._dropped = 0
        self._unreadable = 0
        self._first_unreadable = ""

    def __iter__(self) -> Iterator[Seen]:
        for path in self._paths:
            try:
                with _open(path) as file:
                    yield from self._read(file, path)
            except (OSError, EOFError) as error:
                cause = getattr(error, "strerror", None) or error
                raise UnreadableLogError(f"{path}: cannot be read: {cause}") from None
        if not self.attempts:
            first = f"; {self._first_unreadable}" if self._unreadable else ""
            raise UnreadableLogError(f"found no line of a pgguard audit log{first}")

    def gaps(self) -> list[str]:
        """What the logs could not tell, once they have been read."""
        told = {
            "attempts were logged by a release that kept only the first 20 statements, cut short, "
            "with no sizes of results and no times of statements or pauses": self._without_facts,
            "attempts held statements that are missing from the log, or cut short": self._partial,
            "attempts were lost by the proxy, as the log's gap lines say": self._dropped,
            f"lines were skipped as unreadable; {self._first_unreadable}": self._unreadable,
        }
        return [f"{count:,} {what}." for what, count in told.items() if count]

    def _read(self, file: IO[bytes], path: str) -> Iterator[Seen]:
        decode = msgspec.json.Decoder(_Line).decode
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            self._lines += 1
            if self._lines % PROGRESS_LINES == 0:
                self._progress(self._lines)
            text = text.removeprefix(BOM_UTF8).strip()
            try:
                seen = self._understand(decode(text)) if text else None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                self._unreadable += 1
                cause = "it is not UTF-8" if b"\0" in text else error
                self._first_unreadable = self._first_unreadable or f"{path}:{number}: {cause}"
                continue
            if seen is not None:
                yield seen

    def _understand(self, line: _Line) -> Seen | None:
        if line.version != 1:
            raise ValueError(f"it has format version {line.version}, which needs a newer pgguard")
        self._dropped += line.lines_dropped
        if line.type != "attempt" or line.agent is None:
            return None
        facts = bytes(line.facts)
        if facts:
            shape = (_shape_of if len(facts) <= _CACHED_BYTES else _shape_of.__wrapped__)(facts)
            in_transaction, is_partial = line.in_transaction, line.facts_omitted
        else:
            shape = _guess_shape(tuple(line.sql))
            in_transaction = _ends_without_beginning(shape)
            is_partial = shape.is_partial or line.statements > len(line.sql)
            self._without_facts += 1
        self.attempts += 1
        self._partial += is_partial
        receipt = line.receipt or _Receipt()
        sizes = line.sizes or Sizes(sum(write.rows or 0 for write in receipt.writes))
        if receipt.rows_changed is not None:
            sizes.rows_written = receipt.rows_changed
        return Seen(
            line.agent,
            shape,
            in_transaction,
            line.result,
            line.outcome,
            line.sqlstate or "",
            {breach.rule for breach in line.breaches} | ({line.rule} if line.rule else set()),
            receipt.key_sha256 is not None,
            line.duration_ms / 1000,
            sizes,
            receipt.rows_changed is not None,
            line.sql,
        )


def _open(path: str) -> AbstractContextManager[IO[bytes]]:
    if path == "-":
        return nullcontext(sys.stdin.buffer)
    return BufferedReader(gzip.GzipFile(path)) if path.endswith(".gz") else Path(path).open("rb")


@lru_cache(maxsize=_CACHED)
def _shape_of(facts: bytes) -> Shape:
    return Shape(tuple(from_outline(each) for each in msgspec.json.decode(facts)))


@lru_cache(maxsize=_CACHED)
def _guess_shape(texts: tuple[str, ...]) -> Shape:
    guesses = [_guess(text) for text in texts]
    return Shape(tuple(each for each in guesses if each is not None), None in guesses)


@lru_cache(maxsize=_CACHED)
def _guess(redacted: str) -> Statement | None:
    """Reads a logged text again, with some constant wherever it has a question mark."""
    for constant in ("'1'", "1"):
        script = analyze(_CONSTANT.sub(constant, redacted).encode(errors="replace"), Dialect())
        if script.problem is None and len(script.statements) == 1:
            return script.statements[0]
    return None


def _ends_without_beginning(shape: Shape) -> bool:
    statements = shape.statements
    begins = any(each.control is Control.BEGIN for each in statements)
    return bool(statements) and ends_transaction(statements[-1]) and not begins
