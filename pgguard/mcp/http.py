"""Streamable HTTP. The proxy judges each bearer token, as the password of a login."""

import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import anyio
import psycopg
import uvicorn
from mcp.server.auth.routes import build_resource_metadata_url, create_protected_resource_routes
from pydantic import AnyHttpUrl
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pgguard.mcp.arguments import MAX_ARGUMENT_BYTES
from pgguard.mcp.server import MAX_CALLS, Context, build_server
from pgguard.mcp.tools import Tools

PATH: Final = "/mcp"
MAX_TOKEN_LENGTH: Final = 16 * 1024
MAX_CONNECTIONS: Final = 1000
GRACE_SECONDS: Final = 25
_DENIAL: Final = "must be a valid token"  # libpq keeps no SQLSTATE of a failed login


@dataclass(frozen=True)
class Discovery:
    """What tells an OAuth client where to get a token."""

    url: str  # of the endpoint, as clients reach it
    issuer: str


class RequireLogin:
    """Lets a request to the endpoint through only if the proxy admits its token now."""

    def __init__(self, app: ASGIApp, tools_for: Callable[[str], Tools], metadata_url: str) -> None:
        self._app = app
        self._tools_for = tools_for
        self._hints = [f'resource_metadata="{metadata_url}"'] if metadata_url else []
        self._limiter = anyio.CapacityLimiter(MAX_CALLS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and not scope["path"].startswith("/.well-known/"):
            token = _bearer_token(Headers(scope=scope))
            refusal = await anyio.to_thread.run_sync(self._refuse, token, limiter=self._limiter)
        await (refusal or self._app)(scope, receive, send)

    def _refuse(self, token: str) -> Response | None:
        if not token:  # libpq would look for a password of its own
            return self._challenge("Send the header Authorization: Bearer TOKEN.")
        if len(token) <= MAX_TOKEN_LENGTH and token.isascii() and token.isprintable():
            try:
                with self._tools_for(token).client.connect():
                    return None
            except psycopg.Error as error:
                if _DENIAL not in str(error):
                    print(f"Login failed: {' '.join(str(error).split())}", file=sys.stderr)
                    message = "The database cannot be reached with a token now."
                    return JSONResponse({"error": message}, 503, {"Retry-After": "1"})
        return self._challenge("The token was not accepted.", 'error="invalid_token"')

    def _challenge(self, message: str, *hints: str) -> Response:
        challenge = f"Bearer {', '.join([*hints, *self._hints])}".strip()
        return JSONResponse({"error": message}, 401, {"WWW-Authenticate": challenge})


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def serve_http(
    listener: socket.socket,
    tools_for: Callable[[str], Tools],
    tls: tuple[Path, Path] | None,
    discovery: Discovery | None,
) -> None:
    def tools_of_caller(context: Context) -> Tools:
        assert context.request is not None
        return tools_for(_bearer_token(context.request.headers))

    routes, metadata_url = [], ""
    if discovery is not None:
        url = AnyHttpUrl(discovery.url)
        routes = create_protected_resource_routes(url, [discovery.issuer])  # type: ignore[list-item]
        metadata_url = str(build_resource_metadata_url(url))
    # With no session, any replica can answer any call. No Host is ruled out, as an ingress may set
    # any, and a page that rebinds a name to this address gains nothing without a token.
    app = build_server(tools_of_caller).streamable_http_app(
        streamable_http_path=PATH,
        stateless_http=True,
        json_response=True,
        max_request_body_size=2 * MAX_ARGUMENT_BYTES,
        host="",
        custom_starlette_routes=routes,
    )
    config = uvicorn.Config(
        RequireLogin(app, tools_for, metadata_url),
        ssl_certfile=tls and tls[0],
        ssl_keyfile=tls and tls[1],
        ssl_keyfile_password="",  # or OpenSSL would prompt for one
        log_level="warning",
        access_log=False,
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    uvicorn.Server(config).run([listener])
