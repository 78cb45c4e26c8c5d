"""What every request passes through, whoever sent it."""

import re
import secrets
from typing import Final
from urllib.parse import urlsplit

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from pgguard.console.logins import SignIn
from pgguard.console.paths import root
from pgguard.console.rendering import render

LOCAL_PATH: Final = re.compile(r"/(?!/)[\w/.~%?=&+@:-]*", re.ASCII)
HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

log = structlog.get_logger()


@web.middleware
async def protect(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        if request.method == "POST" and _is_cross_site(request):
            raise web.HTTPForbidden(reason="Another site sent this form")
        response = await handler(request)
    except web.HTTPError as error:
        advice = "Nothing was done. Go back, reload the page, and try again."
        response = render(
            root(request), "problem.html", error.status, title=error.reason, advice=advice
        )
    except Exception:
        log.exception("page_failed")
        advice = "Its log has the details. The pgguard command can do all that the console does."
        response = render(
            root(request), "problem.html", 500, title="The console failed", advice=advice
        )
    if (location := response.headers.get("Location", "")).startswith("/"):
        response.headers["Location"] = root(request) + location
    response.headers.update(HEADERS)
    return response


def _is_cross_site(request: web.Request) -> bool:
    """The sign-in form has no token yet, so this is all that protects it."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and urlsplit(origin).netloc != request.host


def check_token(login: SignIn, fields: dict[str, str]) -> None:
    if not secrets.compare_digest(fields.get("token", "").encode(), login.form_token.encode()):
        raise web.HTTPForbidden(reason="This form is out of date")


async def read_fields(request: web.Request) -> dict[str, str]:
    try:
        form = {
            name: text for name, text in (await request.post()).items() if isinstance(text, str)
        }
    except (ValueError, LookupError):
        raise web.HTTPBadRequest(reason="This form cannot be read") from None
    fields = {**request.query, **form, **request.match_info}
    if any(re.search("[\0\ud800-\udfff]", text) for text in fields.values()):
        raise web.HTTPBadRequest(reason="Postgres cannot take that text")
    return fields


def local_path(path: str) -> str:
    return path if LOCAL_PATH.fullmatch(path) else "/"
