"""Whether traces are wanted, and a client's trace context. It works without OpenTelemetry."""

import os
import re
from typing import Final
from urllib.parse import unquote

from pgguard.sql.lexer import comments

SCAN_BYTES: Final = 16_384
MAX_STATE_MEMBERS: Final = 32
_PARENT: Final = re.compile(rb"traceparent\s*[=:]\s*'?([0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f-]{19})\b")
_STATE: Final = re.compile(rb"tracestate\s*[=:]\s*(?:'((?:\\'|[^'])*)'|([^\s']+))")
_STATE_MEMBER: Final = re.compile(  # as W3C Trace Context has it
    r"([a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13})"
    r"=[ -+\--<>-~]{1,256}"
)
_LAST_COMMENT: Final = re.compile(rb"/\*([^*]*)\*/[\s;]*\Z")


def wanted_exporters() -> list[str]:
    """The SDK would export to localhost unasked; pgguard waits to be given a place."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    default = "otlp" if otlp_setting("ENDPOINT") else "none"
    names = (os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or default).split(",")
    return [name.strip().lower() for name in names if name.strip().lower() not in ("", "none")]


def otlp_setting(name: str) -> str:
    own, shared = (os.environ.get(f"OTEL_EXPORTER_OTLP_{x}{name}", "") for x in ("TRACES_", ""))
    return own.strip() or shared.strip()


def traceparent_in(text: bytes) -> str | None:
    """As sqlcommenter writes it; after a space follows the comment's tracestate, if it has one.

    Only a comment counts: a literal must not leave.
    """
    head, tail = text[:SCAN_BYTES], text[-SCAN_BYTES:] if len(text) > SCAN_BYTES else b""
    places = list(comments(head)) if b"traceparent" in head else []
    if b"traceparent" in tail and (last := _LAST_COMMENT.search(tail[tail.rfind(b"/*") :])):
        places.append(last[1])
    for comment in places:
        if parent := _PARENT.search(comment):
            return f"{parent[1].decode()} {_tracestate_in(comment)}".rstrip()
    return None


def _tracestate_in(comment: bytes) -> str:
    """One that is not valid is dropped here, because the SDK would put it in the log."""
    if not (found := _STATE.search(comment)):
        return ""
    # sqlcommenter doubles each % for a driver that takes %s, which does not always undo that.
    text = unquote((found[1] or found[2] or b"").replace(b"%%", b"%").replace(b"\\'", b"'"))
    members = [each for part in text.split(",") if (each := part.strip(" \t"))]
    is_valid = len(members) <= MAX_STATE_MEMBERS and all(map(_STATE_MEMBER.fullmatch, members))
    return ",".join(members) if is_valid else ""
