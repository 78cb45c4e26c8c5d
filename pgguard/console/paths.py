"""Where the console's own paths start, which behind an ingress need not be at `/`."""

import re
from typing import Final

from aiohttp import web

PREFIX: Final = web.AppKey("prefix", str)
VALID_PREFIX: Final = re.compile(r"(/[\w~-][\w.~-]*)*", re.ASCII)


def known_prefix(request: web.Request) -> str:
    forwarded = request.headers.get("X-Forwarded-Prefix", "").rstrip("/")
    return request.app[PREFIX] or (forwarded if VALID_PREFIX.fullmatch(forwarded) else "")


def root(request: web.Request) -> str:
    """What goes ahead of a link. A relative one is right under any prefix that was stripped."""
    depth = request.rel_url.raw_path.count("/") - 1
    return known_prefix(request) or "/".join([".."] * depth) or "."


def without_prefix(request: web.Request, path: str) -> str:
    """An ingress may strip the prefix, or leave it on."""
    prefix, resource = request.app[PREFIX], request.match_info.route.resource
    if resource is None or not f"{resource.canonical}/".startswith(f"{prefix}/"):
        return path
    return "/" + path.removeprefix(prefix).removeprefix("/")
