"""How the time to ask for approval grows with the rows, and what approved batches cost."""

import re
import time
from statistics import median
from typing import Any

import psycopg

from bench.journal import watched
from bench.report import Spread, duration, table
from bench.rig import NAME, Rig
from pgguard.approvals import requests

ROUNDS = 3
ASKED_ROWS = 10_000
BACKFILL_ROWS = 300_000
BATCHES = 30
JOURNAL = "journal = true\n"
ASKING = f"{JOURNAL}approve_above_rows = 1\n"
WORK = {
    "UPDATE": "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid BETWEEN %s AND %s",
    "DELETE": "DELETE FROM pgbench_accounts WHERE aid BETWEEN %s AND %s",
}


def _ask(agent: psycopg.Connection[Any], statement: str, rows: int) -> str:
    try:
        with agent.transaction():
            agent.execute(statement, [1, rows])
    except psycopg.Error as error:
        if request := re.search(r"the request (apr_\w+) is waiting", str(error)):
            return request[1]
        raise
    raise RuntimeError("the work committed with no approval")


def _forget_requests(rig: Rig) -> None:
    rig.server.execute("DELETE FROM pgguard.approval_requests", NAME)
    rig.server.execute("VACUUM pgbench_accounts, pgguard.journal_rows", NAME)


def _time_to_ask(rig: Rig, agent: psycopg.Connection[Any], statement: str, rows: int) -> float:
    started = time.perf_counter()
    _ask(agent, statement, rows)
    elapsed = time.perf_counter() - started
    _forget_requests(rig)
    return elapsed


def asking(rig: Rig) -> str:
    count, rows = max(2, rig.sized(ASKED_ROWS)), []
    with watched(rig), rig.pgguard(policy=ASKING) as proxy, proxy.connect() as agent:
        for title, statement in WORK.items():
            small, large = [], []
            for _ in range(min(rig.rounds, ROUNDS)):
                small.append(_time_to_ask(rig, agent, statement, count))
                large.append(_time_to_ask(rig, agent, statement, 10 * count))
            ratio = Spread.of([more / less for more, less in zip(large, small, strict=True)])
            rows.append([title, *(duration(median(each)) for each in (small, large)), str(ratio)])
    header = ["", f"{count:,} rows", f"{10 * count:,} rows", "Ratio"]
    return table("Time to ask for approval, from BEGIN to the request", header, rows)


def _time_to_backfill(agent: psycopg.Connection[Any], size: int) -> float:
    started = time.perf_counter()
    for first in range(1, size * BATCHES, size):
        with agent.transaction():
            agent.execute(WORK["UPDATE"], [first, first + size - 1])
    return time.perf_counter() - started


def backfilling(rig: Rig) -> str:
    size = max(2, rig.sized(BACKFILL_ROWS) // BATCHES)
    free, approved = [], []
    with (
        watched(rig),
        rig.pgguard(policy=JOURNAL) as journaling,
        rig.pgguard(policy=ASKING) as holding,
        journaling.connect() as unasked,
        holding.connect() as agent,
        rig.server.connect(NAME) as approver,
    ):
        for _ in range(min(rig.rounds, ROUNDS)):
            free.append(_time_to_backfill(unasked, size))
            _forget_requests(rig)
            request = _ask(agent, WORK["UPDATE"], size)
            requests.decide(approver, request, True, batches_up_to=size * BATCHES)
            approved.append(_time_to_backfill(agent, size))
            _forget_requests(rig)
    ratio = Spread.of([some / none for some, none in zip(approved, free, strict=True)])
    return table(
        f"Time to update {size * BATCHES:,} rows in {BATCHES} batches",
        ["", "Needing no approval", "Under one approval", "Ratio"],
        [["UPDATE", *(duration(median(each)) for each in (free, approved)), str(ratio)]],
    )
