"""Text for an approver's eyes."""

import re

import psycopg

from pgguard.approvals.reading import Piece, Run, Write
from pgguard.schema.stored_work import COPY_BYTES_SHOWN


def visible(text: str) -> str:
    """Spells out what would steer a terminal, reverse a line or not show at all."""
    return re.sub(
        r"[^\t\n -~]",
        lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1],
        text.replace("\r\n", "\n"),
    )


def explain(error: Exception) -> str:
    """The server's message and hint, without its trace of the ledger's functions."""
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        return ". ".join(filter(None, [error.diag.message_primary, error.diag.message_hint]))
    return str(error).strip()


def one_line(text: str) -> str:
    """An agent's line break can't pass for a line of ours."""
    return visible(text).replace("\n", "\\n")


def literal(text: str | None) -> str:
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def describe(write: Write, most: int | None = None) -> list[str]:
    """With `most`, only so many of its runs, and of the lines of a COPY's data."""
    lines = [f"| {text}" for text in visible(write.text).split("\n")]
    lines += [f"may differ ({each.ignored}): {each.text}" for each in write.sql if each.ignored]
    if write.scope:
        lines.append(
            "with " + "; ".join(f"{name} = {value}" for name, value in write.scope.items())
        )
    shown = write.runs[:most]
    if len(write.runs) > 1:
        more = f". These are the first {most}" * (len(shown) < len(write.runs))
        lines.append(f"It runs {len(write.runs):,} times{more}.")
    labels = write.labels() if shown[0].parameters else {}
    return lines + [text for run in shown for text in _run(run, labels, most)]


def _run(run: Run, labels: dict[int, str], most: int | None) -> list[str]:
    values = [
        f"{labels.get(number, '')} ${number} = {_parameter(each)}".lstrip()
        for number, each in enumerate(run.parameters, 1)
    ]
    lines = [", ".join(values)] if values else []
    if run.copy:
        rows = run.copy.text.removesuffix("\n").split("\n")
        whole = rows[:most] == rows and run.copy.bytes <= COPY_BYTES_SHOWN
        lines.append(f"{run.copy.bytes:,} bytes of data{':' if whole else ', which begin:'}")
        lines += [f"| {row}" for row in rows[:most]]
    return lines


def _parameter(value: Piece) -> str:
    return literal(value.text) + (f" (may differ: {value.ignored})" if value.ignored else "")
