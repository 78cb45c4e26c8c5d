"""Recent changes, and undoing one."""

from typing import Final
from urllib.parse import quote

from aiohttp import web

from pgguard.approvals.requests import Sample
from pgguard.console.visit import Visit, redirect
from pgguard.evidence.headlines import Effect, effects_of, headline
from pgguard.undo import history, runner
from pgguard.undo.model import Result, State, UndoError, Work

PAGE: Final = 25


def listing(visit: Visit) -> web.Response:
    role, table = (visit.fields.get(name, "").strip() or None for name in ("agent", "table"))
    found = history.recent(
        visit.connection, role=role, table=table, older_than=visit.get("before"), limit=PAGE + 1
    )
    return visit.page(
        "changes.html",
        changes=[(work, _headline(work)) for work in found[:PAGE]],
        older=found[PAGE - 1].id if len(found) > PAGE else None,
    )


def one(visit: Visit, status: int = 200, plan: Result | None = None) -> web.Response:
    try:
        work = history.find(visit.connection, visit.fields["id"])
    except UndoError as error:
        if error.kind not in ("unknown", "ambiguous"):
            raise
        return visit.missing("That change cannot be shown", f"The cause: {error}.")
    return visit.page(
        "change.html",
        status,
        work=work,
        headline=_headline(work),
        effects=_effects(work),
        samples=list(map(Sample.of, history.rows(visit.connection, work))),
        plan=plan,
        keep=_keep(visit),
    )


def undo(visit: Visit) -> web.Response:
    """Planning is a POST too, since it rehearses the undo and so takes its locks."""
    confirmed = visit.get("confirm") is not None
    with visit.trying("Nothing was undone"):
        work = history.find(visit.connection, visit.fields["id"])
        result = (runner.apply if confirmed else runner.plan)(
            visit.connection, [work], _keep(visit)
        )
        if result.state in (State.READY, State.CONFLICT):
            return one(visit, 200 if result.state is State.READY else 409, result)
        visit.tell("The change is undone." if result.receipt else "It was already undone.")
        return redirect(f"/changes/{quote(work.id)}")
    return one(visit, 409)


def _keep(visit: Visit) -> list[str]:
    return list(filter(None, map(str.strip, visit.fields.get("keep", "").split(","))))


def _effects(work: Work) -> list[Effect]:
    return effects_of(
        {
            t.table: {"insert": t.inserted, "update": t.updated, "delete": t.deleted}
            for t in work.tables
        }
    )


def _headline(work: Work) -> str:
    return headline(_effects(work)) if work.tables else "Work with no recorded rows"


ROUTES: Final = [
    ("GET", "/changes", listing),
    ("GET", "/changes/{id}", one),
    ("POST", "/changes/{id}", undo),
]
