"""Cuts work down to a page, and remembers whether it had to, so that the page can say so."""

from dataclasses import dataclass, replace
from typing import Final, TypeVar

from pgguard.approvals.reading import Piece, Run, Write
from pgguard.schema.stored_work import COPY_BYTES_SHOWN

MAX_WRITES: Final = 50
MAX_RUNS: Final = 5
MAX_CHARACTERS: Final = 5000
MAX_PIECES: Final = 100
MAX_PAGE_CHARACTERS: Final = 100_000

Item = TypeVar("Item")


@dataclass
class Excerpt:
    cut: bool = False
    room: int = MAX_PAGE_CHARACTERS

    def writes(self, writes: list[Write]) -> list[tuple[Write, int]]:
        """Each with the number of times that it really runs."""
        return [(self._write(each), len(each.runs)) for each in self._first(writes, MAX_WRITES)]

    def _first(self, items: list[Item], most: int) -> list[Item]:
        self.cut |= len(items) > most
        return items[:most]

    def _write(self, write: Write) -> Write:
        runs = self._first(write.runs, MAX_RUNS)
        scope = {
            self._text(name): self._text(value)
            for name, value in self._first(list(write.scope.items()), MAX_PIECES)
        }
        return Write(self._pieces(write.sql), scope, [self._run(each) for each in runs])

    def _run(self, run: Run) -> Run:
        if run.copy is None:
            return Run(self._pieces(run.parameters))
        self.cut |= run.copy.bytes > COPY_BYTES_SHOWN
        return Run(self._pieces(run.parameters), replace(run.copy, text=self._text(run.copy.text)))

    def _pieces(self, pieces: list[Piece]) -> list[Piece]:
        kept = [
            each if each.text is None else replace(each, text=self._text(each.text))
            for each in self._first(pieces, MAX_PIECES)
        ]
        return kept + [Piece("…")] * (len(pieces) > len(kept))

    def _text(self, whole: str) -> str:
        kept = whole[: min(MAX_CHARACTERS, self.room)]
        self.room -= len(kept)
        self.cut |= kept != whole
        return whole if kept == whole else kept + "…"
