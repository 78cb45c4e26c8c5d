"""Routes, signing in, and running each page under its visitor's login."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Final

import psycopg
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from pgguard.approvals.text import explain
from pgguard.console import logins, paths
from pgguard.console.logins import Refused, SignIn, SignIns
from pgguard.console.oidc import SIGN_IN_SECONDS, Callback, OpenId
from pgguard.console.pages import changes, requests, sessions
from pgguard.console.rendering import render
from pgguard.console.safety import check_token, local_path, protect, read_fields
from pgguard.console.settings import Settings
from pgguard.console.visit import FAILURES, Page, Visit, redirect
from pgguard.tokens.provider import ProviderError

COOKIE: Final = "pgguard_console"
OIDC_COOKIE: Final = "pgguard_oidc"
OIDC_CALLBACK: Final = "/oidc-callback"
LIVE_HEADER: Final = "Pgguard-Live"
MAX_FORM_BYTES: Final = 64 * 1024
SIGN_INS_AT_ONCE: Final = 4
SIGN_INS_WAITING: Final = 50
SWEEP_SECONDS: Final = 5
TURN_SECONDS: Final = 70
STATIC: Final = {
    "changes.css": "text/css",
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
LOST: Final = (
    "The connection to Postgres was lost. The console keeps no password, so sign in again."
)
BUSY: Final = "Too many people are signing in. Try again in a moment."
UNSURE: Final = " Then check whether your last action took effect."
EXPIRED: Final = "You were signed out, so nothing was done. Sign in, and try again."

log = structlog.get_logger()


class Console:
    def __init__(self, settings: Settings) -> None:
        self._openid = settings.openid()
        self._own_login = settings.own_login()
        self._url = settings.url
        self._server = settings.server()
        self._prefix = settings.prefix()
        self._logins = SignIns(settings.idle_timeout)
        # Apart, so that strangers at the sign-in form cannot keep an approver waiting.
        self._pages = ThreadPoolExecutor(logins.MAX_LOGINS)
        self._sign_ins = ThreadPoolExecutor(SIGN_INS_AT_ONCE)
        self._queue = asyncio.Semaphore(SIGN_INS_WAITING)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[protect], client_max_size=MAX_FORM_BYTES)
        app.cleanup_ctx.append(self._lifetime)
        app[paths.PREFIX] = self._prefix
        routes: list[tuple[str, str, Handler]] = [
            ("GET", "/healthz", _fixed(b"ok\n", "text/plain")),
            ("GET", "/sign-in", self._offer_sign_in),
            ("POST", "/sign-out", self._sign_out),
        ]
        if self._server:
            routes.append(("POST", "/sign-in", self._sign_in))
        if self._openid is not None:
            routes.append(("GET", "/oidc-sign-in", partial(self._begin_openid, self._openid)))
            routes.append(("GET", OIDC_CALLBACK, partial(self._finish_openid, self._openid)))
        for name, kind in STATIC.items():
            content = files("pgguard.console").joinpath("static", name).read_bytes()
            routes.append(("GET", f"/static/{name}", _fixed(content, kind)))
        for method, path, page in [*requests.ROUTES, *changes.ROUTES, *sessions.ROUTES]:
            routes.append((method, path, self._signed_in(page)))
        for method, path, handler in routes:
            spellings = {path, self._prefix + path, (self._prefix + path).rstrip("/") or "/"}
            app.add_routes(web.route(method, each, handler) for each in spellings)
        return app

    async def _lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async def sweep() -> None:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self._logins.sweep()

        sweeping = asyncio.create_task(sweep())
        yield
        sweeping.cancel()
        self._logins.end_all()
        for threads in (self._pages, self._sign_ins):
            threads.shutdown(wait=False, cancel_futures=True)

    def _login_of(self, request: web.Request) -> SignIn | None:
        return next(filter(None, map(self._logins.find, _cookies(request))), None)

    def _form(
        self, request: web.Request, status: int, then: str, message: str = "", **given: str
    ) -> web.Response:
        database = given.get("database") or self._server.get("dbname", "")
        values = {"user": given.get("user", ""), "database": database, "then": local_path(then)}
        offers = {"has_passwords": bool(self._server), "has_openid": self._openid is not None}
        root = paths.root(request)
        return render(root, "sign_in.html", status, message=message, **values, **offers)

    async def _offer_sign_in(self, request: web.Request) -> web.Response:
        return self._form(request, 200, "/")

    async def _sign_in(self, request: web.Request) -> web.Response:
        fields = await read_fields(request)
        user, password, database, then = (
            fields.get(name, "") for name in ("user", "password", "database", "then")
        )
        address = request.remote or ""
        try:
            if self._queue.locked():
                raise Refused(429, BUSY)
            self._logins.guess(address, user)
            async with self._queue:
                login = await asyncio.get_running_loop().run_in_executor(
                    self._sign_ins, logins.connect, self._server, user, password, database
                )
        except (Refused, psycopg.Error) as error:
            status = error.status if isinstance(error, Refused) else 503
            if status == 503:
                self._logins.forgive(address, user)
                log.warning("postgres_unreachable", error=str(error.__cause__ or error))
            else:
                log.warning("sign_in_refused", address=address)  # the name may be a password
            return self._form(request, status, then, explain(error), user=user, database=database)
        self._logins.forgive(address, user)
        return self._admit(request, login, then)

    async def _begin_openid(self, openid: OpenId, request: web.Request) -> web.Response:
        then = local_path(request.query.get("then", "/"))
        cookie = next(iter(_cookies(request, OIDC_COOKIE)), secrets.token_urlsafe())
        try:
            response = redirect(await openid.begin(self._callback_url(request), cookie, then))
        except ProviderError as error:
            return self._provider_failed(request, then, error)
        self._set_cookie(request, response, OIDC_COOKIE, cookie, SIGN_IN_SECONDS)
        return response

    async def _finish_openid(self, openid: OpenId, request: web.Request) -> web.Response:
        cookie = next(iter(_cookies(request, OIDC_COOKIE)), "")
        callback = Callback(self._callback_url(request), cookie, await read_fields(request))
        try:
            if self._queue.locked():
                raise Refused(429, BUSY)
            async with self._queue:
                person, then = await openid.finish(callback)
                login = await asyncio.get_running_loop().run_in_executor(
                    self._sign_ins, logins.connect_for, person, self._own_login
                )
        except ProviderError as error:
            return self._provider_failed(request, "/", error)
        except (Refused, psycopg.Error) as error:
            cause = str(error.__cause__ or error)
            log.warning("sign_in_refused", address=request.remote, cause=cause)
            status = error.status if isinstance(error, Refused) else 503
            return self._form(request, status, "/", explain(error))
        return self._admit(request, login, then)

    def _callback_url(self, request: web.Request) -> str:
        """A forged Host gains nothing: the provider takes only the URL that was registered."""
        seen = f"{request.scheme}://{request.host}{paths.known_prefix(request)}"
        return (self._url or seen).rstrip("/") + OIDC_CALLBACK

    def _provider_failed(self, request: web.Request, then: str, error: Exception) -> web.Response:
        log.warning("provider_failed", cause=str(error))
        message = "The console could not complete the sign-in with your identity provider."
        return self._form(request, 502, then, f"{message} Its log has the cause.")

    def _admit(self, request: web.Request, login: SignIn, then: str) -> web.Response:
        if earlier := self._login_of(request):
            self._logins.end(earlier)
        self._logins.add(login)
        person = {"person": login.name, "subject": login.person.subject} if login.person else {}
        log.info(
            "signed_in", user=login.user, database=login.database, address=request.remote, **person
        )
        response = redirect(local_path(then))
        self._set_cookie(request, response, COOKIE, login.cookie)
        return response

    def _set_cookie(
        self,
        request: web.Request,
        response: web.Response,
        name: str,
        value: str,
        seconds: int | None = None,
    ) -> None:
        # Behind an ingress that ends TLS, only the browser knows that it is in use. It sends no
        # Origin on its way to and from a provider, but then it is at --url.
        seen_at = request.headers.get("Origin", "") if request.method == "POST" else self._url or ""
        secure = request.secure or seen_at.startswith("https:")
        # With no path, a browser keeps it to the folder in which it sees this page.
        path = paths.known_prefix(request)
        response.set_cookie(
            name, value, path=path, max_age=seconds, httponly=True, samesite="Lax", secure=secure
        )

    async def _sign_out(self, request: web.Request) -> web.Response:
        if login := self._login_of(request):
            check_token(login, await read_fields(request))
            self._logins.end(login)
        response = redirect("/sign-in")
        response.del_cookie(COOKIE, path=paths.known_prefix(request))
        return response

    def _signed_in(self, page: Page) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            fields, acting = await read_fields(request), request.method == "POST"
            path = paths.without_prefix(request, request.path)
            then, login = paths.without_prefix(request, request.raw_path), self._login_of(request)
            database = fields.get("database", "")
            if login is None:
                # The front page refuses a newcomer nothing, and load balancers check it.
                status = 200 if path == "/" and not _cookies(request) else 403
                return self._form(request, status, then, EXPIRED * acting, database=database)
            if database not in ("", login.database):
                message = f"This link is for the database {database}. Sign in to it."
                return self._form(request, 403, then, message, user=login.user, database=database)
            if acting:
                check_token(login, fields)
            visit = Visit(login, paths.root(request), path, fields, LIVE_HEADER in request.headers)
            if not visit.live:
                login.active = time.monotonic()
            try:
                return await self._in_turn(login, lambda: _show(page, visit))
            except Refused as refusal:
                status, message = refusal.status, str(refusal)
            except FAILURES as error:
                if not login.connection.closed:
                    advice = f"The cause: {explain(error)}. Reload to try again."
                    return render(
                        paths.root(request),
                        "problem.html",
                        503,
                        title="That did not work",
                        advice=advice,
                    )
                status, message = 503, LOST + UNSURE * acting
            self._logins.end(login)
            return self._form(
                request, status, then, message, user=login.user, database=login.database
            )

        return handle

    async def _in_turn(self, login: SignIn, work: Callable[[], web.Response]) -> web.Response:
        try:
            await asyncio.wait_for(login.turn.acquire(), TURN_SECONDS)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(reason="An earlier page is still loading") from None
        running = asyncio.get_running_loop().run_in_executor(self._pages, work)
        running.add_done_callback(lambda _: login.turn.release())
        return await asyncio.shield(running)


def _cookies(request: web.Request, name: str = COOKIE) -> list[str]:
    """Each of that name: another console on the same host may have set one."""
    header = ";".join(request.headers.getall("Cookie", []))
    return re.findall(rf"(?:^|;) *{name}=([\w-]+)", header)


def _show(page: Page, visit: Visit) -> web.Response:
    logins.admit(visit.login)
    return page(visit)


def _fixed(body: bytes, content_type: str) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handle
