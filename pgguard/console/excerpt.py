"""Cuts work down to a page, and remembers whether it had to, so that the page can say so."""

from dataclasses import dataclass, replace
from typing import Final, NamedTuple, TypeVar

from pgguard.approvals.grouping import alike, worst
from pgguard.approvals.reading import Piece, Run, Write
from pgguard.schema.stored_work import COPY_BYTES_SHOWN

MAX_WRITES: Final = 50
MAX_RUNS: Final = 5
MAX_CHARACTERS: Final = 5000
MAX_PIECES: Final = 100
MAX_PAGE_CHARACTERS: Final = 100_000
BRIEF_CHARACTERS: Final = 300

Item = TypeVar("Item")


class Shown(NamedTuple):
    write: Write
    times: int  # that it really runs
    labels: dict[int, str]
    order: list[int]  # of its parameters' places, with those that vary from run to run first


class Statement(NamedTuple):
    """Writes that differ only in their constants."""

    first: list[Shown]
    total: int


def _is_constant(write: Write, place: int) -> bool:
    return len({tuple(run.parameters[place : place + 1]) for run in write.runs}) == 1


@dataclass
class Excerpt:
    cut: bool = False
    room: int = MAX_PAGE_CHARACTERS

    def statements(self, writes: list[Write]) -> list[Statement]:
        groups = alike(writes)
        self.cut |= len(groups) > MAX_WRITES
        return [
            Statement(
                [self._shown(each) for each in self._first(group, MAX_RUNS)],
                len(group),
            )
            for group in worst(groups, MAX_WRITES)
        ]

    def is_brief(self) -> bool:
        return not self.cut and MAX_PAGE_CHARACTERS - self.room <= BRIEF_CHARACTERS

    def _shown(self, write: Write) -> Shown:
        labels = write.labels() if write.runs[0].parameters else {}
        shown = self._write(write)
        order = sorted(range(len(shown.runs[0].parameters)), key=lambda n: _is_constant(shown, n))
        return Shown(shown, len(write.runs), labels, order)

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
