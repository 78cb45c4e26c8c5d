"""A file's default key, which holds the scope that it runs in."""

import hashlib
import json
import time
from typing import Final

from psycopg import errors

from pgguard.client.client import LEDGER_PAUSE
from pgguard.client.connection import Connection
from pgguard.policy.decide.scope import (
    EVERY_SETTING,
    SCOPE_STATUS,
    in_scope,
    scope_of,
    scope_query,
    settings_in,
)

_NO_LEDGER: Final = (
    errors.InvalidSchemaName,
    errors.UndefinedFunction,
    errors.UndefinedTable,
    errors.InsufficientPrivilege,
)


def scoped_key(connection: Connection, key: str) -> str:
    announced = connection.info.parameter_status(SCOPE_STATUS)
    patterns = EVERY_SETTING if announced is None else tuple(announced.split(","))
    names = in_scope(settings_in(connection.info.options), patterns)
    [row] = connection.fetch(scope_query([f"${n + 1}" for n in range(len(names))]), *names)
    path, role, *values = [value or "" for value in row]
    scope = scope_of(path, role, dict(zip(names, values, strict=True)))
    if not scope or _ran_with_no_scope(connection, key):
        return key
    return f"{key}:{hashlib.sha256(json.dumps(scope).encode()).hexdigest()[:32]}"


def _ran_with_no_scope(connection: Connection, key: str) -> bool:
    """A receipt with no version is from before there were scopes, and counts in every one.

    The ledger withholds a receipt only where it knows the work's scope to be another.
    """
    try:
        while (found := connection.key_status(key)).status == "in_progress":
            time.sleep(LEDGER_PAUSE)  # until the connection's own deadline
    except _NO_LEDGER:
        return False  # the proxy will say what is missing
    return found.receipt is not None and "version" not in found.receipt.fields
