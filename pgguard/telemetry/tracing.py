"""Whether traces are wanted, and a client's traceparent. It works without OpenTelemetry."""

import os
import re
from typing import Final

from pgguard.sql.lexer import comments

SCAN_BYTES: Final = 16_384
_PARENT: Final = re.compile(rb"traceparent\s*[=:]\s*'?([0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f-]{19})\b")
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
    """As sqlcommenter writes it. Only a comment counts: a literal must not leave."""
    head, tail = text[:SCAN_BYTES], text[-SCAN_BYTES:] if len(text) > SCAN_BYTES else b""
    places = list(comments(head)) if b"traceparent" in head else []
    if b"traceparent" in tail and (last := _LAST_COMMENT.search(tail[tail.rfind(b"/*") :])):
        places.append(last[1])
    return next((found[1].decode() for found in map(_PARENT.search, places) if found), None)
