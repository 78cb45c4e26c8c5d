"""Sets the profile's search_path, lock_timeout and principal just ahead of a statement.

Each goes in the same packet as its statement, and none outlasts its request on a pooled server.
"""

from functools import lru_cache
from typing import Final

from pgguard.policy.decide.block import Phase, commits
from pgguard.policy.decide.name_rules import Suspect
from pgguard.policy.decide.own_path import OWN_PATH_QUERY, hiding, own_path
from pgguard.policy.decide.pins import Pinning, as_setting, may_wait_for_locks, pinning_for
from pgguard.session import errors
from pgguard.session.context import Context
from pgguard.session.state.flow import Closing, Steps
from pgguard.session.state.internal import InternalQuery
from pgguard.session.transaction import bare_names, principal
from pgguard.session.transaction.in_flight import running
from pgguard.session.transaction.waiting import settle
from pgguard.sql.facts import Control, Statement
from pgguard.wire.errors import Error

_MAX_MILLISECONDS: Final = 2**31 - 1
_UNITS: Final = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
_SHOW_TIMEOUT: Final = b"SHOW lock_timeout"
_TIMEOUT_NOW: Final = "pg_catalog.current_setting('lock_timeout')"
# The session's own values wait on the server, so that they can be put back without a round trip.
_PUT_ASIDE: Final = b"""
    SELECT pg_catalog.set_config('pgguard.lent', ARRAY[pg_catalog.current_setting('search_path'),
        pg_catalog.current_setting('lock_timeout')]::pg_catalog.text, false)"""
_PUT_BACK: Final = b"""
    SELECT pg_catalog.set_config('search_path', (kept::pg_catalog.text[])[1], false),
        pg_catalog.set_config('lock_timeout', (kept::pg_catalog.text[])[2], false),
        pg_catalog.set_config('pgguard.lent', '', false)
    FROM pg_catalog.current_setting('pgguard.lent', true) kept
    WHERE kept OPERATOR(pg_catalog.<>) ''"""


def before(s: Context, statement: Statement) -> Steps:
    """Ahead of a Query, Bind or Execute, once the server is in the statement's transaction."""
    pinning = pinning_for(statement, s.block.is_autocommit())
    if commits(statement) and s.block.phase is Phase.OPEN and s.block.has_written():
        pinning = Pinning.LOCAL  # for deferred triggers
    if pinning is Pinning.LENT:
        if s.transaction.pinned_session_in == s.request.number:
            return
        # Behind other work it cannot end the transaction, and neither must the loan.
        if s.transaction.attempt.statement_count == 0 and not s.portals.any_unstarted():
            yield from _lend(s, statement)
            return
    if pinning is Pinning.QUIET:
        suspects = _suspects(s, statement)
        if suspects or _needs_pin(s):
            yield from _pin_quietly(s, statement, suspects)
    elif pinning is not Pinning.NONE:
        if s.settings.pin_is_unchecked and s.block.phase is not Phase.FAILED:
            yield from _require_nothing_hidden(s)
        _pin(s, statement)


def before_look_up(s: Context, statement: Statement) -> None:
    """Ahead of a Parse or Describe, which resolve the names of queries."""
    if not statement.standalone and pinning_for(statement, False) is Pinning.LOCAL:
        _pin(s, statement)


def take_back(s: Context) -> None:
    """Behind the request's last message, so that a pooler has not yet given the server away."""
    moves = any(each.control is not Control.NONE for each in running(s))
    failure = s.request.failure
    if s.block.is_autocommit() and not moves and (failure is None or failure.reported):
        if not s.server.is_synced():
            s.server.send_sync()
        s.server.send_internal(InternalQuery(_PUT_BACK))
        s.server.send_sync()
        s.transaction.pin_session_in(0)


def take_back_on_rollback(s: Context) -> list[bytes]:
    """What must follow pgguard's ROLLBACK, ahead of the Sync that frees a pooled server."""
    return [_PUT_BACK] if s.transaction.pinned_session_in else []


def _needs_pin(s: Context) -> bool:
    return not s.transaction.is_pinned and s.block.phase is not Phase.FAILED


def _pin(s: Context, statement: Statement) -> None:
    if _needs_pin(s):
        limits_waits = not may_wait_for_locks(statement)
        _set(s, limits_waits, True)
        if s.rules.pins_principal:
            principal.pin(s)
        s.transaction.set_pinned(limits_waits)
    if s.rules.permissions.names.has_suspects:
        bare_names.check(s, _suspects(s, statement))


def _suspects(s: Context, statement: Statement) -> list[Suspect]:
    names = s.rules.permissions.names
    is_needed = names.has_suspects and s.block.phase is not Phase.FAILED
    return names.suspects(statement) if is_needed else []


def _require_nothing_hidden(s: Context) -> Steps:
    """What a login is asked, for a session that a reload has given a new pin."""
    asked = s.server.send_internal(InternalQuery(OWN_PATH_QUERY.encode()))
    s.transaction.set_pinned(False)
    yield from settle(s)
    own = own_path([row[0] for row in asked.table(1)])
    problem = hiding(s.rules.profile.search_path or (), own)
    if problem is not None:
        happened, advice = problem
        text = f"pgguard: the policy has changed. {happened} {errors.now_true(s, None)} {advice}"
        raise Closing("search_path pinned", Error.new("42501", s.dialect.encode(text), fatal=True))
    s.settings.set_pin_unchecked(False)


def _lend(s: Context, statement: Statement) -> Steps:
    """COMMIT ends the server's implicit transaction with no ReadyForQuery, as Sync would not."""
    s.server.send_internal(InternalQuery(b"BEGIN"))
    if s.settings.pin_is_unchecked:
        yield from _require_nothing_hidden(s)
    for sql in (b"COMMIT AND CHAIN", _PUT_BACK, _PUT_ASIDE):
        s.server.send_internal(InternalQuery(sql))
    _set(s, not may_wait_for_locks(statement), False)
    if s.rules.pins_principal:
        principal.pin(s)  # it ends with this transaction, but stops a subject that is paused
    s.server.send_internal(InternalQuery(b"COMMIT"))
    s.transaction.pin_session_in(s.request.number)


def _set(s: Context, limits_waits: bool, is_local: bool) -> None:
    path = s.rules.profile.search_path
    limit = _milliseconds(s) if limits_waits else 0
    only_limits = is_local and not path and not s.block.is_autocommit()
    if only_limits and limit and _has_no_shorter_timeout(s, limit):
        s.server.send_internal(InternalQuery(b"SET LOCAL lock_timeout = %d" % limit))
    elif sql := _setting_query(path, limit, is_local):
        pinned = s.server.send_internal(InternalQuery(s.dialect.encode(sql)))
        block, transaction = s.block, s.transaction
        has_set = block.made_local_setting or block.made_lasting_setting
        is_fresh = transaction.attempt.statement_count <= 1 and not transaction.pinned_session_in
        if only_limits and limit and is_fresh and not has_set:
            s.settings.note_timeout(limit, pinned)


def _has_no_shorter_timeout(s: Context, limit: int) -> bool:
    """As an earlier transaction found. A plain SET costs the server far less than a query."""
    pinned = s.settings.timeout_under(limit)
    return pinned is not None and len(pinned.rows) > 0 and _duration(pinned.value()) == limit


@lru_cache(maxsize=64)
def _duration(shown: bytes) -> int:
    value = shown.decode()
    unit = value.lstrip("0123456789")
    return int(value.removesuffix(unit)) * _UNITS[unit]


def _pin_quietly(s: Context, statement: Statement, suspects: list[Suspect]) -> Steps:
    if statement.command == "SHOW":
        principal.pin_for_show(s)
    path = s.rules.profile.search_path
    if path:
        if suspects:  # no query may rule them out, so the path ends short of them
            path = path[: min([path.index(each.table.schema) for each in suspects])]
            s.transaction.set_pinned(False)
        schemas = ", ".join([_literal(each) for each in (*path, "pg_temp")])
        s.server.send_internal(
            InternalQuery(s.dialect.encode(f"SET LOCAL search_path = {schemas}"))
        )
    limit = _milliseconds(s)
    if limit and (statement.command != "SHOW" or "lock_timeout" in statement.redacted.lower()):
        shown = s.server.send_internal(InternalQuery(_SHOW_TIMEOUT))
        yield from settle(s)
        if not 0 < _duration(shown.value()) <= limit:
            s.server.send_internal(InternalQuery(b"SET LOCAL lock_timeout = %d" % limit))


def _milliseconds(s: Context) -> int:
    return min(round((s.rules.profile.lock_timeout or 0) * 1000), _MAX_MILLISECONDS)


@lru_cache(maxsize=256)
def _setting_query(path: tuple[str, ...] | None, milliseconds: int, is_local: bool) -> str:
    values: dict[str, str] = {}
    if path:
        values["search_path"] = _literal(as_setting(path))
    if milliseconds:
        values["lock_timeout"] = (
            f"CASE WHEN {_TIMEOUT_NOW} OPERATOR(pg_catalog.<>) '0' AND "
            f"{_TIMEOUT_NOW}::pg_catalog.interval OPERATOR(pg_catalog.<) '{milliseconds}ms' "
            f"THEN {_TIMEOUT_NOW} ELSE '{milliseconds}' END"
        )
    calls = [f"pg_catalog.set_config('{name}', {values[name]}, {is_local})" for name in values]
    return f"SELECT {', '.join(calls)}" if calls else ""


def _literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
