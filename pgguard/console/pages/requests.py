"""Requests: those that wait, those past, and one to decide."""

from typing import Any, Final
from urllib.parse import quote

from aiohttp import web

from pgguard.approvals import requests, text, wording
from pgguard.approvals.overview import overview
from pgguard.console.excerpt import Excerpt
from pgguard.console.visit import Visit, redirect
from pgguard.schema.admin import LedgerError

PAGE: Final = 25
MAX_WAITING: Final = 200
PAST: Final = [status for status in requests.STATUSES if status != "pending"]


def listing(visit: Visit) -> web.Response:
    status, before = visit.get("status"), visit.get("before")
    statuses = [status] if status in PAST else PAST
    past = requests.search(visit.connection, statuses, before=before, limit=PAGE + 1)
    pending = [] if before else requests.search(visit.connection, ["pending"], limit=MAX_WAITING)
    older = past[PAGE - 1].id if len(past) > PAGE else None
    return visit.page("requests.html", pending=pending, past=past[:PAGE], older=older, filters=PAST)


def one(visit: Visit, status: int = 200) -> web.Response:
    request = requests.find(visit.connection, visit.fields["id"])
    if request is None:
        return _missing(visit)
    contents = (
        requests.Contents([], []) if visit.live else requests.contents(visit.connection, request)
    )
    excerpt = Excerpt()
    statements = excerpt.statements(contents.writes or [])
    return visit.page(
        "request.html",
        status,
        request=request,
        statements=statements,
        is_brief=excerpt.is_brief(),
        readable=contents.writes is not None,
        cut=excerpt.cut,
        samples=contents.samples,
        overview=overview(request.effects(), contents.samples),
        losses=wording.losses(request),
        next_step=wording.next_step(request),
        coverage=wording.coverage(request),
        caveat=wording.caveat(request),
        draft=visit.fields if status == 409 else {},
    )


def whole_text(visit: Visit) -> web.Response:
    request = requests.find(visit.connection, visit.fields["id"])
    if request is None:
        return _missing(visit)
    lines = []
    for number, write in enumerate(requests.contents(visit.connection, request).writes or [], 1):
        lines += [f"Statement {number}", *map(text.one_line, text.describe(write)), ""]
    return web.Response(text="\n".join(lines))


def decide(visit: Visit) -> web.Response:
    note, choice = visit.get("note"), visit.get("decision")
    if choice not in ("approve", "deny"):
        raise web.HTTPBadRequest(reason="Choose Approve or Deny")
    with visit.trying("Your decision was not recorded"):
        loosening = _loosening(visit) if choice == "approve" else {}
        requests.decide(
            visit.connection, visit.fields["id"], choice == "approve", note, **loosening
        )
        return _back(visit)
    return one(visit, 409)


def _loosening(visit: Visit) -> dict[str, Any]:
    chosen: dict[str, Any] = {"any_values": True} if visit.get("any_values") else {}
    for name in ("up_to", "batches_up_to"):
        if typed := visit.fields.get(name, "").strip():
            try:
                chosen[name] = wording.row_limit(typed)
            except ValueError as error:
                raise LedgerError(str(error)) from None
    if len(chosen) > 1:
        raise LedgerError("choose only one way to allow more than is shown")
    return chosen


def retry(visit: Visit) -> web.Response:
    with visit.trying("It was not tried again"):
        requests.retry(visit.connection, visit.fields["id"])
    return _back(visit)


def _back(visit: Visit) -> web.Response:
    return redirect(f"/requests/{quote(visit.fields['id'], safe='')}")


def _missing(visit: Visit) -> web.Response:
    return visit.missing(
        "No such request",
        f"It is not in the database {visit.login.database}. It may be in another, or was pruned.",
    )


ROUTES: Final = [
    ("GET", "/", listing),
    ("GET", "/requests/{id}", one),
    ("POST", "/requests/{id}", decide),
    ("POST", "/requests/{id}/retry", retry),
    ("GET", "/requests/{id}/retry", _back),  # after signing in again
    ("GET", "/requests/{id}/sql", whole_text),
]
