"""search_path and lock_timeout: the settings that a profile pins, and how, for each statement.

They are set anew in each transaction, which is all that a pooler lets last, and again after any
statement that could have changed them.
"""

import re
from enum import Enum
from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.scope import schemas_in
from pgguard.sql.facts import Control, Statement
from pgguard.sql.functions import Effect, effect_of
from pgguard.sql.settings import UNKNOWN
from pgguard.sql.temporary import TEMPORARY_SCHEMA

_CONCURRENTLY: Final = re.compile(r"\bconcurrently\b", re.IGNORECASE)
_PINNABLE: Final = re.compile(r"search_path|lock_timeout|\.", re.IGNORECASE)
_KEEP_PATH: Final = "Leave search_path alone, and give the schema of any table outside it."


class Pinning(Enum):
    NONE = "none"
    LOCAL = "local"  # by a query, for the rest of the transaction
    QUIET = "quiet"  # by SET LOCAL, since a query would take the transaction's snapshot too early
    LENT = "lent"  # for the session, until the request ends: the statement ends transactions itself


def pinning_for(statement: Statement, is_autocommit: bool) -> Pinning:
    if statement.control is not Control.NONE or statement.two_phase or statement.shows:
        return Pinning.NONE
    if statement.command in ("SET", "RESET", "LISTEN", "UNLISTEN", "DISCARD ALL"):
        return Pinning.NONE
    if statement.command == "SHOW" and not shows_a_pin(statement):
        return Pinning.NONE
    if statement.inert:
        return Pinning.NONE if is_autocommit else Pinning.QUIET
    if is_autocommit and (statement.standalone or statement.may_commit):
        return Pinning.LENT
    return Pinning.LOCAL


def shows_a_pin(statement: Statement) -> bool:
    return statement.command == "SHOW" and _PINNABLE.search(statement.redacted) is not None


def may_wait_for_locks(statement: Statement) -> bool:
    """Waits that hold up no reader or writer, and do harm when cut short.

    A concurrent build would leave an invalid index, and a migration runner would fail to queue.
    """
    if statement.standalone:
        return _CONCURRENTLY.search(statement.redacted) is not None
    if statement.plain or statement.tables:
        return False
    return any(effect_of(each.schema, each.name) is Effect.LOCKS for each in statement.functions)


def as_setting(schemas: tuple[str, ...]) -> str:
    """With pg_temp last, where a temporary table cannot take another's name."""
    return ", ".join([*[identifier(schema) for schema in schemas], TEMPORARY_SCHEMA])


def identifier(name: str) -> str:
    if re.fullmatch(r"[a-z_][a-z0-9_$]*", name):
        return name
    return '"' + name.replace('"', '""') + '"'


def other_search_path(pinned: tuple[str, ...], values: tuple[str, ...]) -> Refusal | None:
    for value in values:
        schemas = list(dict.fromkeys(schemas_in(value)))
        if schemas[:1] == ["pg_catalog"]:
            del schemas[0]
        if schemas[-1:] == [TEMPORARY_SCHEMA]:
            del schemas[-1]
        if tuple(schemas) != pinned:
            doubt = "pgguard cannot tell whether this" if value == UNKNOWN else "this"
            happened = (
                f"The policy pins search_path to {', '.join(pinned)}, and {doubt} changes it."
            )
            return Refusal(Rule.NOT_ALLOWED, happened, _KEEP_PATH, key="search_path")
    return None
