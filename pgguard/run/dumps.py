"""pg_dump's plain output, as SQL alone."""

import re
from bisect import bisect
from typing import Final

from pgguard.sql import lexer

_HEADER: Final = re.compile(rb"\s*--(\r?\n)-- PostgreSQL database dump\r?\n")
# They keep psql from running commands that the dump might hold, and their key is random.
_RESTRICTION: Final = rb"\\(?:un)?restrict [A-Za-z0-9]+"
_OPENS_LARGE_OBJECT: Final = b"\nSELECT pg_catalog.lo_open("


def as_dumped(content: bytes) -> bytes | None:
    """With plain newlines, but any carriage return in its data kept. None if it is no dump."""
    header = _HEADER.match(content)
    return None if header is None else content.replace(header[1], b"\n")


def without_psql_lines(sql: bytes) -> bytes:
    """Each leaves an empty line, so that the others keep their numbers."""
    pattern = _RESTRICTION
    if _HEADER.match(sql) and _OPENS_LARGE_OBJECT in sql:
        pattern += rb"|BEGIN;|COMMIT;"  # round the large objects, which need a transaction
    line = re.compile(rb"^(?:%b)[ \t\r]*$" % pattern, re.MULTILINE)
    if not line.search(sql):
        return sql
    edges = [edge for _, start, end in lexer.tokens(sql) for edge in (start, end)]
    return line.sub(lambda found: found[0] if bisect(edges, found.start()) % 2 else b"", sql)
