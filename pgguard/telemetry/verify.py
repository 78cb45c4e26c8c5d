"""Follows the chain through audit logs, and finds the first line that breaks it."""

import codecs
import gzip
import json
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

from pgguard.telemetry.chain import Link, Position, head_file, link_of, parse_head

MAX_LINE_BYTES: Final = 16 * 1024 * 1024
_MARKER: Final = b'{"version":1,"type":"chain_'
_GAP: Final = b'{"version":1,"type":"gap"'


class Unreadable(Exception):
    pass


class Line(NamedTuple):
    file: str
    number: int
    text: bytes
    is_whole: bool

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Broken(Exception):
    def __init__(self, line: Line, kind: str, detail: str) -> None:
        super().__init__(f"{line}: {kind}: {detail}")
        self.line = line
        self.kind = kind  # changed, removed, reordered or inserted


@dataclass
class Report:
    chained: int = 0
    unchained: int = 0
    last: Position | None = None
    doubts: list[str] = field(default_factory=list)  # what the chain leaves unproven
    broken: Broken | None = None


def verify(logs: Sequence[str], keys: Sequence[bytes], is_excerpt: bool) -> Report:
    """`logs` are oldest first. Raises Unreadable."""
    walk = _Walk(logs, keys, is_excerpt)
    try:
        walk.run()
    except Broken as broken:
        walk.report.broken = broken
    return walk.report


class _Walk:
    def __init__(self, logs: Sequence[str], keys: Sequence[bytes], is_excerpt: bool) -> None:
        self.report = Report()
        self._keys = keys
        self._is_excerpt = is_excerpt
        # Read first, since a log that is being written is never behind its head.
        self._heads = [] if is_excerpt else [head for log in logs if (head := self._head_of(log))]
        self._lines = (line for log in logs for line in _lines_of(log))
        self._previous = Line(logs[-1], 0, b"", True)
        self._first_file = ""  # to hold a chained line
        self._runs: dict[str, Position] = {}
        self._open_ends: dict[str, Line] = {}
        self._fragment: Line | None = None

    def run(self) -> None:
        report = self.report
        for line in self._lines:
            link = link_of(line.text)
            if link is not None:
                self._chained(line, link)
            else:
                self._unchained(line)
            self._previous = line
        if self._fragment is not None:
            self._reject(self._fragment)
        for head in self._heads:
            if not self._has_reached(head):
                end = self._previous._replace(number=self._previous.number + 1)
                raise Broken(end, "removed", "the log ends before the last line that was written")
            self._open_ends.pop(head.run, None)
        for line in self._open_ends.values():
            report.doubts.append(
                f"{line}: this run has no closing line here (it goes on, or it crashed), "
                "so later lines could be missing"
            )
        if report.unchained:
            report.doubts.insert(0, f"{report.unchained} unchained lines prove nothing")

    def _unchained(self, line: Line) -> None:
        if not line.is_whole and not _is_json(line.text):
            self.report.doubts.append(f"{line}: the file ends in a torn line")
        elif self._fragment is not None:
            self._reject(self._fragment)
        elif not self.report.chained and not self._is_excerpt:
            self.report.unchained += 1
            if line.text.startswith(_MARKER) and b'"after_torn_line"' in line.text:
                self._reject(line)  # only a chain has such lines
        elif _is_json(line.text):
            self._reject(line)
        else:
            self._fragment = line  # a crash may have left it, and then the next line says so

    def _reject(self, line: Line) -> None:
        raise Broken(line, "changed", "it has no valid link, so it was altered or inserted")

    def _chained(self, line: Line, link: Link) -> None:
        report = self.report
        if not link.is_genuine(self._keys):
            other = "" if report.chained else ", or was written under another key"
            raise Broken(line, "changed", f"it does not match its hash{other}")
        marker = json.loads(line.text) if line.text.startswith(_MARKER) else {}
        if self._fragment is not None:
            if not marker.get("after_torn_line"):
                self._reject(self._fragment)
            report.doubts.append(f"{self._fragment}: a crash tore this line")
            self._fragment = None
        position = link.position
        self._first_file = self._first_file or line.file
        if position.run in self._runs:
            self._follow(line, link, self._runs[position.run])
        elif not self._is_excerpt:
            self._begin(line, position, marker)
        if line.text.startswith(_GAP):
            dropped = json.loads(line.text)["lines_dropped"]
            report.doubts.append(f"{line}: pgguard could not write {dropped} lines here")
        self._runs[position.run] = report.last = position
        self._open_ends[position.run] = line
        if marker.get("type") == "chain_closed":
            del self._open_ends[position.run]
        report.chained += 1

    def _follow(self, line: Line, link: Link, last: Position) -> None:
        skipped = link.position.number - last.number - 1
        if skipped < 0:
            raise Broken(line, "reordered", "it repeats a line, or belongs earlier")
        if skipped:
            raise self._missing(line, last.run, last.number + 1, f"{skipped} missing before it")
        if link.previous != last.mac:
            raise Broken(line, "changed", "it was written after another line than the one here")

    def _begin(self, line: Line, position: Position, marker: dict[str, Any]) -> None:
        """The first line seen of a run."""
        is_first = not self.report.chained
        is_top = self._previous.file != line.file or not self._previous.number
        is_opening = marker.get("type") == "chain_opened"
        is_cut = is_first and is_top and marker.get("file_was_empty") is False
        if not is_opening or is_cut or (position.number > 1 and line.file != self._first_file):
            number = position.number - 1
            raise self._missing(line, position.run, number, "the lines before it are missing")
        if is_first and not is_top and marker["file_was_empty"]:
            raise Broken(self._previous, "inserted", "the file was empty when the next was written")
        follows = marker["follows"] and Position(**marker["follows"])
        if is_first:
            if follows or position.number > 1:
                self.report.doubts.append(f"{line}: the chain goes on from a file not given here")
        elif not follows:
            if position.number == 1:
                self.report.doubts.append(f"{line}: this run has no link to the one before it")
        elif not self._has_reached(follows):
            detail = "the last lines before this restart are missing"
            raise self._missing(line, follows.run, follows.number, detail)

    def _has_reached(self, position: Position) -> bool:
        last = self._runs.get(position.run)
        return last is not None and (last.number > position.number or last == position)

    def _missing(self, line: Line, run: str, number: int, detail: str) -> Broken:
        for later in self._lines:
            link = link_of(later.text)
            if link and link.position[:2] == (run, number) and link.is_genuine(self._keys):
                hint = "" if later.file == line.file else " (give the oldest file first)"
                return Broken(line, "reordered", f"{later} belongs before it{hint}")
        return Broken(line, "removed", detail)

    def _head_of(self, log: str) -> Position | None:
        if log == "-" or not Path(log).name:
            return None
        path = head_file(Path(log))
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Unreadable(f"cannot read {path}: {error.strerror}") from None
        head = parse_head(content, self._keys)
        if head is None:
            self.report.doubts.append(f"{path}: it is damaged, or was written under another key")
        return head


def _lines_of(log: str) -> Iterator[Line]:
    opener = gzip.open if log.endswith(".gz") else open
    try:
        with nullcontext(sys.stdin.buffer) if log == "-" else opener(log, "rb") as file:
            for number, text in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
                if len(text) >= MAX_LINE_BYTES:
                    raise Unreadable(f"{log}:{number}: a line is over {MAX_LINE_BYTES} bytes long")
                if bare := text.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"):
                    yield Line(log, number, bare, text.endswith(b"\n"))
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"cannot read {log}: {getattr(error, 'strerror', '') or error}") from None


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
