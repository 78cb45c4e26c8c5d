"""One connection to the proxy, on which every wait ends and every result is bounded."""

import json
import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final

import psycopg
from psycopg import pq
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult

from pgguard.client.answers import Column, KeyStatus, Receipt, Request, Rows
from pgguard.client.job import Parameter, Settings, Statement

POLL_SECONDS: Final = 0.1  # how soon an interruption is noticed
CANCEL_SECONDS: Final = 1.0
COPY_CHUNK_BYTES: Final = 64 * 1024
_REQUEST_STATUS: Final = (
    "SELECT pg_catalog.to_json(r) FROM (SELECT *, pgguard.applier($1) FROM pgguard.approval($1)) r"
)


class UnguardedError(Exception):
    """The DSN does not lead to an enforcing proxy, so a key would be ignored."""


@dataclass
class Allowance:
    """How much more of the results may be kept."""

    rows: int = 0
    size: int = 0  # in bytes

    def take(self, size: int) -> bool:
        if self.rows <= 0 or size > self.size:
            return False
        self.rows -= 1
        self.size -= size
        return True


class Connection:
    """Its methods raise psycopg.Error. It is closed once `why_stop` gives a reason."""

    def __init__(self, connection: psycopg.Connection[Any], why_stop: Callable[[], str]) -> None:
        self.info = connection.info
        self._connection = connection
        self._pgconn = connection.pgconn
        self._why_stop = why_stop
        self._is_committing = False
        self._scope: Settings = {}
        self._outer: dict[str, str] = {}  # what the scope's settings were before

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def require_proxy(self) -> None:
        mode = self.info.parameter_status("pgguard.mode")
        if mode != "enforce":
            raise UnguardedError(
                f"the proxy is in {mode} mode" if mode else "it does not lead to a pgguard proxy"
            )

    def execute(self, statement: Statement, allowance: Allowance | None = None) -> Rows:
        """The last result. Rows past the allowance are read and dropped."""
        allowance = allowance or Allowance()
        self._send(statement)
        current, last = Rows(), Rows()
        error: psycopg.Error | None = None
        try:
            while (result := self._next_result()) is not None:
                if result.status == pq.ExecStatus.SINGLE_TUPLE:
                    _add_row(current, result, allowance)
                elif result.status == pq.ExecStatus.COPY_IN:
                    self._copy_in(statement.copy_data)
                elif result.status == pq.ExecStatus.COPY_OUT:
                    self._discard_copy()
                elif result.status == pq.ExecStatus.FATAL_ERROR:
                    error = error or error_from_result(result)
                else:
                    current.columns = _columns(result)
                    current.tag = (result.command_status or b"").decode()
                    current, last = Rows(), current
        except psycopg.OperationalError:
            self._connection.close()
            if error is None:  # else the server has said why it is closing
                raise
        if error is not None:
            raise error
        return last

    def command(self, sql: str) -> str:
        """Its tag."""
        return self.execute(Statement(sql)).tag

    def fetch(self, sql: str, *parameters: str) -> list[tuple[str | None, ...]]:
        """For pgguard's own queries, which bound their results themselves."""
        texts = tuple(Parameter(each.encode()) for each in parameters)
        return self.execute(Statement(sql, texts), Allowance(1 << 30, 1 << 30)).rows

    @contextmanager
    def reading(self, scope: Settings | None = None) -> Iterator[None]:
        """A transaction that sees the latest commits, and keeps nothing."""
        self.command("BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY")
        try:
            self.enter_scope(scope or {})
            yield
        finally:
            self._scope, self._outer = {}, {}
            with suppress(psycopg.Error):
                self.command("ROLLBACK")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction for a call of the ledger's, whatever the role's defaults are."""
        self.command("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE")
        try:
            yield
            self.command("COMMIT")
        except psycopg.Error:
            with suppress(psycopg.Error):
                self.command("ROLLBACK")
            raise

    def enter_scope(self, scope: Settings) -> None:
        """Until the transaction ends. Settings that only the previous scope named go back."""
        if scope == self._scope:
            return
        for name, value in {**self._outer, **scope}.items():
            [(now,)] = self.fetch("SELECT pg_catalog.current_setting($1, true)", name)
            self._outer.setdefault(name, now or "")
            if value != (now or ""):  # a policy may pin it, and refuse any SET
                self.fetch("SELECT pg_catalog.set_config($1, $2, true)", name, value)
        self._scope = scope

    def key_status(self, key: str, scope: Settings | None = None) -> KeyStatus:
        with self.reading(scope):
            [(status, receipt)] = self.fetch("SELECT status, receipt FROM pgguard.outcome($1)", key)
        return KeyStatus(status or "", Receipt.of(json.loads(receipt or "null")))

    def request_status(self, request: str) -> Request | None:
        """None if this login has no such request, or it has been pruned."""
        with self.reading():
            rows = self.fetch(_REQUEST_STATUS, request)
        if not rows:
            return None
        fields = json.loads(rows[0][0] or "")
        return Request(request, fields["status"], fields["note"], fields)

    def withdraw(self, request: str) -> None:
        """Raises psycopg.Error if it is too late for that."""
        self.fetch("SELECT pgguard.withdraw($1)", request)

    def _send(self, statement: Statement) -> None:
        if self.is_closed:
            raise psycopg.OperationalError("the connection is closed")
        self._is_committing = statement.sql == "COMMIT"
        sql = statement.sql.encode(errors="surrogateescape")
        if parameters := statement.parameters:
            self._pgconn.send_query_params(
                sql,
                [each.data for each in parameters],
                [each.type_oid for each in parameters],
                [pq.Format.BINARY if each.is_binary else pq.Format.TEXT for each in parameters],
            )
        else:
            self._pgconn.send_query(sql)
        self._pgconn.set_single_row_mode()

    def _next_result(self) -> PGresult | None:
        self._flush()
        while self._pgconn.is_busy():
            self._wait(selectors.EVENT_READ)
        return self._pgconn.get_result()

    def _copy_in(self, data: bytes | None) -> None:
        for start in range(0, len(data or b""), COPY_CHUNK_BYTES):
            while not self._pgconn.put_copy_data((data or b"")[start : start + COPY_CHUNK_BYTES]):
                self._flush()
            self._flush()
        while not self._pgconn.put_copy_end(b"the job has no data" if data is None else None):
            self._flush()

    def _discard_copy(self) -> None:
        while (size := self._pgconn.get_copy_data(1)[0]) >= 0:
            if size == 0:
                self._wait(selectors.EVENT_READ)

    def _flush(self) -> None:
        while self._pgconn.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)

    def _wait(self, events: int) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._pgconn.socket, events)
            while not (reason := self._why_stop()):
                if selector.select(POLL_SECONDS):
                    self._pgconn.consume_input()
                    return
        # Postgres would go on, locks and all. But a cancel would end a COMMIT's wait for a standby.
        if not self._is_committing:
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=CANCEL_SECONDS)
        self._connection.close()
        raise psycopg.OperationalError(reason)


def pause(seconds: float, why_stop: Callable[[], str]) -> bool:
    """False if it was cut short."""
    end = time.monotonic() + seconds
    while not why_stop():
        if (left := end - time.monotonic()) <= 0:
            return True
        time.sleep(min(left, POLL_SECONDS))
    return False


def _columns(result: PGresult) -> tuple[Column, ...]:
    return tuple(
        Column((result.fname(index) or b"").decode(errors="replace"), result.ftype(index))
        for index in range(result.nfields)
    )


def _add_row(rows: Rows, result: PGresult, allowance: Allowance) -> None:
    if rows.is_cut:
        return
    rows.columns = rows.columns or _columns(result)
    values = [result.get_value(0, index) for index in range(result.nfields)]
    if allowance.take(sum(len(value or b"") + 1 for value in values)):
        rows.rows.append(tuple(v if v is None else v.decode(errors="replace") for v in values))
    else:
        rows.is_cut = True
