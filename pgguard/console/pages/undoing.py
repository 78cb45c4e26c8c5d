"""Undoing a change, and restoring what it destroyed.

Planning is a POST too, since it is a rehearsal and takes the same locks. Its result is kept with
the sign-in, and shown after a redirect: the Back button then never leads to a form's answer.
"""

import secrets
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import quote

from aiohttp import web

from pgguard.console.rendering import count, link
from pgguard.console.visit import Visit, redirect
from pgguard.restore import model as restored
from pgguard.restore import runner as restoring
from pgguard.undo import history, runner
from pgguard.undo.model import Result, State, Work

CHOICES: Final = ("keep", "only", "despite", "skip")


@dataclass
class Trial:
    """What came of the latest plan, or of an attempt that was stopped."""

    work: str = ""
    choices: dict[str, str] = field(default_factory=lambda: dict.fromkeys(CHOICES, ""))
    undo: Result | None = None
    restore: restored.Result | None = None
    has_failed: bool = False
    token: str = field(default_factory=lambda: secrets.token_urlsafe(8))

    def is_stopped(self) -> bool:
        return self.has_failed or (self.undo is not None and self.undo.state is State.CONFLICT)

    def listed(self, choice: str) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, self.choices[choice].split(",")))))


def trial_of(visit: Visit, work: Work) -> Trial:
    kept = visit.login.trial
    if isinstance(kept, Trial) and (kept.token, kept.work) == (visit.get("plan"), work.id):
        return kept
    return Trial()


def copies_of(visit: Visit, work: Work) -> restored.Status:
    """Work that can be undone needs no restore."""
    if work.why_not is None:
        return restored.Status(False, None, None)
    return restoring.status(visit.connection, work)


def undo(visit: Visit) -> web.Response:
    trial = Trial(choices={name: visit.fields.get(name, "") for name in CHOICES})
    with visit.trying("Nothing was undone"):
        work = history.find(visit.connection, visit.fields["id"])
        trial.work = work.id
        result = (runner.apply if visit.get("confirm") else runner.plan)(
            visit.connection,
            [work],
            trial.listed("keep"),
            tables=list(filter(None, [trial.choices["only"]])),
            despite=trial.listed("despite"),
            skip_conflicts=bool(trial.choices["skip"]),
        )
        if result.already_undone:
            return _finish(visit, "It was already undone.")
        if result.state is State.UNDONE:
            return _finish(visit, "The change is undone.")
        if result.state is State.PARTLY_UNDONE:
            left = count(sum(each.rows for each in result.left), "row")
            return _finish(visit, f"The change is partly undone, with {left} left for later.")
        trial.undo = result
    trial.has_failed = trial.undo is None
    return _show(visit, trial)


def restore(visit: Visit) -> web.Response:
    trial = Trial()
    with visit.trying("Nothing was restored"):
        work = history.find(visit.connection, visit.fields["id"])
        trial.work = work.id
        result = (restoring.apply if visit.get("confirm") else restoring.plan)(
            visit.connection, work
        )
        if result.state is restored.State.ALREADY_RESTORED:
            return _finish(visit, "It was already restored.")
        if result.state is restored.State.RESTORED:
            but = f" Not brought back: {'; '.join(result.left_out)}." * bool(result.left_out)
            return _finish(visit, f"Restored: {'; '.join(result.data or result.objects)}.{but}")
        trial.restore = result
    trial.has_failed = trial.restore is None
    return _show(visit, trial)


def _show(visit: Visit, trial: Trial) -> web.Response:
    visit.login.trial = trial
    return redirect(link(_page(visit), plan=trial.token))


def _finish(visit: Visit, notice: str) -> web.Response:
    visit.login.trial = None
    visit.tell(notice)
    return redirect(_page(visit))


def _page(visit: Visit) -> str:
    return f"/changes/{quote(visit.fields['id'], safe='')}"
