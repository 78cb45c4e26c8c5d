"""The `schema` tool's answer, which stays small however large the database is."""

import json
import re
from collections.abc import Iterable
from importlib.resources import files
from itertools import accumulate
from typing import Any, Final

from pgguard.client.connection import Connection
from pgguard.mcp.arguments import array_of
from pgguard.mcp.results import MAX_BYTES, MAX_LISTED, Result

MAX_DESCRIBED: Final = 40
MAX_NAMED: Final = 300
MAX_COMMENT_LENGTH: Final = 500

_TABLES: Final = files(__package__).joinpath("tables.sql").read_text()
_DETAILS: Final = files(__package__).joinpath("details.sql").read_text()
_NARROW: Final = "Call schema again with a narrower pattern, or a name, to see columns."


def describe(connection: Connection, pattern: str, limits: dict[str, Any]) -> Result:
    with connection.reading():
        [(count, first, schemas)] = connection.fetch(
            _TABLES,
            _like([pattern.replace('"', "")], 2),
            _like(limits.get("tables", ["*"]), 2),
            _like(limits.get("deny_tables", []), 2),
            str(MAX_NAMED),
        )
        matches = int(count or 0)
        names: dict[int, str] = dict(json.loads(first or "[]"))
        tables: list[dict[str, Any]] = []
        if 0 < matches <= MAX_DESCRIBED:
            oids, masks = array_of(list(map(str, names))), _like(limits.get("mask", []), 3)
            sizes = str(MAX_COMMENT_LENGTH), str(MAX_LISTED)
            [(details,)] = connection.fetch(_DETAILS, oids, masks, *sizes)
            tables = json.loads(details or "[]")

    described = _fitting(tables, MAX_BYTES) or list(map(_shortened, tables[:1]))
    fields = {"matches": matches, "tables": described, "cut": len(described) < matches}
    if limits:
        fields["limits"] = {
            key: _fitting(value, MAX_BYTES // 16, "...") if isinstance(value, list) else value
            for key, value in limits.items()
        }
    if len(described) < matches:
        fields["names"] = _fitting(list(names.values())[len(described) :], MAX_BYTES // 4, "...")
        counts = list(json.loads(schemas or "{}").items())
        fields["tables_by_schema"] = dict(_fitting(counts, MAX_BYTES // 8))
        fields["next"] = _NARROW
    elif not matches:
        fields["next"] = "No table that you may use matches. Try a wider pattern, such as *order*."
    return Result(fields)


def _like(patterns: Iterable[str], parts: int) -> str:
    """Globs over dotted names, as the queries take them. Missing leading parts match anything."""
    spelled = []
    for pattern in patterns:
        escaped = re.sub(r"[\\%_]", r"\\\g<0>", pattern).replace("*", "%").replace("?", "_")
        spelled.append("\x01".join((["%"] * parts + escaped.rsplit(".", parts - 1))[-parts:]))
    return array_of(spelled)


def _fitting(items: list[Any], size: int, *mark_of_more: str) -> list[Any]:
    totals = accumulate(len(json.dumps(each, ensure_ascii=False).encode()) for each in items)
    kept = [each for each, total in zip(items, totals, strict=True) if total <= size]
    return kept if len(kept) == len(items) else [*kept, *mark_of_more]


def _shortened(table: dict[str, Any]) -> dict[str, Any]:
    """A table that is too large by itself."""
    more = "... and more: query information_schema"
    return {
        key: _fitting(value, MAX_BYTES // (2 if key == "columns" else 8), more)
        if isinstance(value, list)
        else value
        for key, value in table.items()
    }
