"""Requests: those that wait, those past, and one to decide."""

from typing import Final

from aiohttp import web

from pgguard.approvals import requests, text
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


def one(visit: Visit, draft: str = "", status: int = 200) -> web.Response:
    request = requests.find(visit.connection, visit.fields["id"])
    if request is None:
        return _missing(visit)
    contents = (
        requests.Contents([], []) if visit.live else requests.contents(visit.connection, request)
    )
    excerpt = Excerpt()
    writes = excerpt.writes(contents.writes or [])
    return visit.page(
        "request.html",
        status,
        request=request,
        writes=writes,
        readable=contents.writes is not None,
        cut=excerpt.cut,
        samples=contents.samples,
        draft=draft,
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
        up_to = _limit(visit.get("up_to")) if choice == "approve" else None
        requests.decide(visit.connection, visit.fields["id"], choice == "approve", note, up_to)
        return redirect(f"/requests/{visit.fields['id']}")
    return one(visit, note or "", 409)


def _limit(field: str | None) -> int | None:
    if field is None:
        return None
    if not field.isdecimal() or len(field) > len(str(requests.MAX_UP_TO)):
        raise LedgerError("the limit must be a whole number of rows")
    return int(field)


def _missing(visit: Visit) -> web.Response:
    return visit.missing(
        "No such request",
        f"It is not in the database {visit.login.database}. It may be in another, or was pruned.",
    )


ROUTES: Final = [
    ("GET", "/", listing),
    ("GET", "/requests/{id}", one),
    ("POST", "/requests/{id}", decide),
    ("GET", "/requests/{id}/sql", whole_text),
]
