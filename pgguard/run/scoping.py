"""A file's default key, which holds the scope that it runs in."""

import hashlib
import json
import time
from contextlib import suppress
from typing import Any, Final

import psycopg

from pgguard.ledger.calls import MISSING_SQLSTATES
from pgguard.policy.decide.scope import (
    EVERY_SETTING,
    SCOPE_STATUS,
    in_scope,
    scope_of,
    scope_query,
    settings_in,
)

LEDGER_PAUSE: Final = 0.2


def scoped_key(connection: psycopg.Connection[Any], key: str) -> str:
    announced = connection.info.parameter_status(SCOPE_STATUS)
    patterns = EVERY_SETTING if announced is None else tuple(announced.split(","))
    names = in_scope(settings_in(connection.info.options), patterns)
    [row] = connection.execute(scope_query(["%s"] * len(names)), names)
    path, role, *values = [value or "" for value in row]
    scope = scope_of(path, role, dict(zip(names, values, strict=True)))
    if not scope or _ran_with_no_scope(connection, key):
        return key
    return f"{key}:{hashlib.sha256(json.dumps(scope).encode()).hexdigest()[:32]}"


def _ran_with_no_scope(connection: psycopg.Connection[Any], key: str) -> bool:
    """A receipt with no version is from before there were scopes, and counts in every one."""
    try:
        while (answer := ask_outcome(connection, key))[0] == "in_progress":
            time.sleep(LEDGER_PAUSE)  # until the connection's own deadline
    except psycopg.Error as error:
        if error.sqlstate not in MISSING_SQLSTATES:
            raise
        return False  # the proxy will say what is missing
    status, receipt = answer
    return status == "committed" and not (isinstance(receipt, dict) and "version" in receipt)


def ask_outcome(connection: psycopg.Connection[Any], key: str) -> tuple[str, object]:
    connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY")
    try:
        query = "SELECT status, receipt FROM pgguard.outcome(%s)"
        [(status, receipt)] = connection.execute(query, [key])
    finally:
        with suppress(psycopg.Error):
            connection.execute("ROLLBACK")
    return status, receipt
