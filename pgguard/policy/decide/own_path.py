"""Whether a pinned search_path would hide a schema that the login sees without pgguard.

That is never safe. With citext's schema hidden, Postgres finds text's `=` and raises no error.
"""

import json
from collections.abc import Iterable
from typing import Final

# NULL stands for the value that RESET gives: the role's, the database's or the DSN's, and not one
# that another client left on a pooled connection. It lasts until the transaction ends. Postgres
# expands "$user", and skips the schemas that are missing or closed to the role. The names come as
# hex, which every client_encoding can hold.
OWN_PATH_QUERY: Final = """
    SELECT pg_catalog.encode(pg_catalog.convert_to(path.name::pg_catalog.text, 'UTF8'), 'hex')
    FROM pg_catalog.set_config('search_path', NULL, true) reset,
        pg_catalog.unnest(pg_catalog.current_schemas(reset IS NULL)) WITH ORDINALITY path (name, n)
    ORDER BY path.n"""


def own_path(rows: Iterable[bytes | None]) -> list[str]:
    """From the values of `OWN_PATH_QUERY`, less the schemas that every path holds."""
    names = [bytes.fromhex((each or b"").decode()).decode() for each in rows]
    return [name for name in names if name != "pg_catalog" and not name.startswith("pg_temp_")]


def hidden_schemas(pinned: tuple[str, ...], own: list[str]) -> list[str]:
    return [schema for schema in own if schema not in pinned]


def line_to_write(pinned: tuple[str, ...], own: list[str]) -> str:
    """The key with each hidden schema added, ahead of those that it precedes in the own path."""
    path = list(pinned)
    for schema in hidden_schemas(pinned, own):
        later = [path.index(each) for each in own[own.index(schema) :] if each in path]
        path.insert(min(later, default=len(path)), schema)
    return f"search_path = {json.dumps(path, ensure_ascii=False)}"


def hiding(pinned: tuple[str, ...], own: list[str]) -> tuple[str, str] | None:
    """What is wrong, and what to do about it."""
    hidden = hidden_schemas(pinned, own)
    if not hidden:
        return None
    return (
        f"The policy pins search_path to {', '.join(pinned)}, which hides {', '.join(hidden)} "
        "from this login's own path, so a name or an operator could silently mean another.",
        f"Tell the user to remove that key from the profile, or to write: "
        f"{line_to_write(pinned, own)}",
    )
