"""Cuts a long file into batches, each within the proxy's limits on one request."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from pgguard.sql import lexer
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect, Script

BATCH_SEMICOLONS: Final = 1_000
BATCH_BYTES: Final = 512 * 1024
_UNFINISHED: Final = "syntax error at end of input"


@dataclass(frozen=True)
class Batch:
    start: int  # in bytes of the file
    end: int
    script: Script


def batches_of(sql: bytes) -> Iterator[Batch]:
    """They tile the text. One with a problem is the last."""
    ends = [*_semicolon_ends(sql)[:-1], len(sql)]
    start = first = 0
    while first < len(ends):
        last = first
        while last + 1 < min(len(ends), first + BATCH_SEMICOLONS):
            if ends[last + 1] - start > BATCH_BYTES:
                break
            last += 1
        step = 1
        while True:
            script = analyze(sql[start : ends[last]], Dialect())
            # A rule, or a function's BEGIN ATOMIC, holds semicolons of its own.
            if script.problem is None or script.problem.detail != _UNFINISHED:
                break
            if last + 1 == len(ends):
                break
            last = min(last + 1 + step // 16, len(ends) - 1)
            step += 1
        yield Batch(start, ends[last], script)
        if script.problem is not None:
            return
        start, first = ends[last], last + 1


def _semicolon_ends(sql: bytes) -> list[int]:
    ends: list[int] = []
    position = 0
    for _, start, end in [*lexer.tokens(sql), (0, len(sql), len(sql))]:
        while (position := sql.find(b";", position, start) + 1) > 0:
            ends.append(position)
        position = end
    return ends
