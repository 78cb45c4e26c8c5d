"""Connections for `pgguard run`, on which every wait ends."""

import os
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg

from pgguard.wire import libpq


class Connector:
    """Turns a deadline, Ctrl-C and SIGTERM into a broken connection, which the caller handles
    anyway. Exiting on the spot would leave nobody to find out what became of the transaction.
    """

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._socket: socket.socket | None = None
        self.interruptions = 0
        self.cut_by = ""
        for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._cut)

    @contextmanager
    def connect(self, seconds: float) -> Iterator[psycopg.Connection[Any]]:
        interruptions = self.interruptions
        self.cut_by = ""
        connection = libpq.connect(
            self._dsn, autocommit=True, fallback_application_name="pgguard run"
        )
        with closing(connection), socket.socket(fileno=os.dup(connection.fileno())) as self._socket:
            if self.interruptions > interruptions:
                raise psycopg.OperationalError("interrupted while connecting")
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                yield connection
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def _cut(self, number: int, _: object) -> None:
        if number == signal.SIGALRM:
            self.cut_by = "the time limit passed"
        else:
            self.cut_by = "interrupted"
            self.interruptions += 1
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
