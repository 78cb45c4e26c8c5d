"""Waits for a person to decide a request, with no connection open in between."""

import time
from contextlib import suppress
from typing import Final

import psycopg

from pgguard.run.connection import Connector

PAUSE: Final = 2.0
STEP: Final = 0.1
PATIENCE: Final = 30.0  # for one look
OUTAGE: Final = 600.0


def await_decision(connector: Connector, request: str) -> str:
    """Its new status. That is still "pending" after any signal so far, or a long outage."""
    looked = heard = time.monotonic()
    while not connector.interruptions and time.monotonic() - heard < OUTAGE:
        time.sleep(STEP)
        if time.monotonic() - looked < PAUSE:
            continue
        with suppress(psycopg.Error), connector.connect(PATIENCE) as connection:
            row = connection.execute(
                "SELECT status FROM pgguard.approval(%s)", [request]
            ).fetchone()
            heard = time.monotonic()
            if row != ("pending",):
                return "expired" if row is None else str(row[0])
        looked = time.monotonic()
    return "pending"
