"""What an agent should do about an error from Postgres, such that doing it can succeed."""

from typing import Final

from pgguard.policy.decide.wording import ONE_STATEMENT_A_CALL
from pgguard.session.record.events import Next
from pgguard.wire import errors
from pgguard.wire.errors import Error

_INSPECT: Final = ("40003", "08007", "58", "XX")
_RETRY: Final = ("40", "53", "57", "55P03", "55006", "08000", "08001", "08003", "08006", "72000")
_STOP: Final = ("42501", "28", "0L", "0P")

_SMALLER: Final = "the same statement would pass the server's limit again, so make it do less"
_READ_ONLY: Final = "this server or login is read-only, so no other SQL will help"
_STALE: Final = "a table has changed, so first prepare the statement again, or reconnect"


def advise(error: Error, parameters: dict[bytes, bytes], cancelled: bool) -> tuple[Next, str]:
    """The next step, with a remedy where the step alone would mislead."""
    sqlstate = error.sqlstate
    on_standby = parameters.get(b"in_hot_standby") == b"on"
    if sqlstate == "57014" and not cancelled and b"user request" not in error.message:
        return Next.FIX, _SMALLER  # statement_timeout, in whatever language
    if sqlstate == "53400":  # temp_file_limit and its kin
        return Next.FIX, _SMALLER
    if sqlstate == "0A000" and error.fields.get(errors.ROUTINE) == b"RevalidateCachedQuery":
        return Next.RETRY, _STALE
    if sqlstate == "42601" and error.fields.get(errors.ROUTINE) == b"exec_parse_message":
        return Next.FIX, ONE_STATEMENT_A_CALL
    if sqlstate == "25006":
        if on_standby or parameters.get(b"default_transaction_read_only") == b"on":
            return Next.STOP, _READ_ONLY
    elif on_standby and sqlstate in ("0A000", "55000") and b"recovery" in error.message:
        return Next.STOP, _READ_ONLY
    if sqlstate.startswith(_INSPECT):
        return Next.INSPECT, ""
    if sqlstate.startswith(_STOP):
        return Next.STOP, ""
    return Next.RETRY if sqlstate.startswith(_RETRY) and sqlstate != "40002" else Next.FIX, ""
