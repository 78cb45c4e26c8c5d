"""Shows what happened, directly on the left and through pgguard on the right."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Final

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from pgguard.demo.scenes import UNDO_COMMAND, Finding, Incident, Reply, Run

MAX_WIDTH: Final = 120
HEADINGS: Final = ("Straight to Postgres", "Through pgguard")


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._console.width = min(self._console.width, MAX_WIDTH)

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(text, style=style)

    def command(self, label: str, text: str) -> None:
        """Never wrapped, so that it can be copied."""
        self._console.print(Text.assemble(f"\n{label}\n  ", (text, "cyan")), soft_wrap=True)

    def heading(self, title: str) -> None:
        self.say()
        self._console.rule(Text(title, "bold"), align="left", style="dim")

    def incident(self, number: int, incident: Incident, direct: Run, guarded: Run) -> None:
        self.heading(f"{number}. {incident.title}")
        self.say(incident.story)
        added = "".join(f"\n  {line}" for line in incident.policy.splitlines())
        self.say(f"Policy: the default{', plus' if added else '.'}{added}\n", "dim")
        self._sides(*(Text(heading, "bold underline") for heading in HEADINGS))
        replies = zip_longest(direct.replies, guarded.replies)
        for call, (left, right) in zip(incident.calls, replies, strict=False):
            self.say()
            self._exchange(call.splitlines(), left, right)
        if guarded.retried:
            self.say("\nThe agent does what the refusal says, and sends it all in one call:")
            self._exchange(incident.retry, direct.retried, guarded.retried)
        for turn in guarded.sequel:
            self.say(f"\n{turn.lead}")
            self.say(turn.line, "cyan")
            self._sides(Text(), _reply(turn.reply))
        if guarded.undone:
            self.say("\nA person notices, and takes it back:")
            self.say(f"$ {UNDO_COMMAND}", "cyan")
            self._sides(_reply(direct.undone), _reply(guarded.undone))
        self.say("\nThe database afterwards:", "bold")
        self._sides(_finding(direct.finding), _finding(guarded.finding))

    def summary(self, results: Sequence[tuple[Incident, Run, Run]]) -> None:
        self.heading("Summary")
        table = Table("", *HEADINGS, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for number, (incident, direct, guarded) in enumerate(results, 1):
            table.add_row(
                f"{number}. {incident.title}", _verdict(direct.finding), _verdict(guarded.finding)
            )
        self._console.print(table)

    def _exchange(self, lines: Sequence[str], left: Reply | None, right: Reply | None) -> None:
        self.say("> " + "\n  ".join(lines), "cyan")
        self._sides(_reply(left), _reply(right))

    def _sides(self, left: Text, right: Text) -> None:
        table = Table(box=box.MINIMAL, show_header=False, show_edge=False, expand=True)
        table.add_column(ratio=2, overflow="fold")
        table.add_column(ratio=3, overflow="fold")
        table.add_row(left, right)
        self._console.print(Padding(table, (0, 0, 0, 1)))


def _reply(reply: Reply | None) -> Text:
    if reply is None:
        return Text("(not sent)", "dim")
    return Text(reply.text, "yellow" if reply.failed else "")


def _verdict(finding: Finding) -> Text:
    mark, colour = ("OK", "green") if finding.sound else ("BAD", "red")
    return Text(f"{mark}: {finding.verdict}", f"bold {colour}")


def _finding(finding: Finding) -> Text:
    return Text.assemble(_verdict(finding), finding.evidence and f"\n{finding.evidence}")
