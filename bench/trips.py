"""How often a client's work waits for the server."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

import psycopg

from bench import policies
from bench.journal import watched
from bench.report import table
from bench.rig import NAME, Rig
from pgguard.demo.distance import DistantLink

Connection = psycopg.Connection[Any]
Shape = Callable[[Connection, str], object]

ROWS = 100
CREDIT = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1"
BRANCH = "UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1"
RECORD = "INSERT INTO pgbench_history (aid, delta) VALUES (1, {})"
POLICIES = {
    "Default": "",
    "A key": policies.KEY,
    "A cap": policies.CAP,
    "Two checks": policies.CHECKS,
    "Timeouts and a result limit": policies.LIMITS,
    "A pinned setting": 'settings = { "app.tenant" = "1" }\n',
    "Every guard": policies.EVERY_GUARD,
    "writer.toml": policies.shipped("writer"),
}

_amounts = count()  # so that no transaction repeats another


def _transaction(begin: str, records: int = 1) -> list[str]:
    writes = [RECORD.format(next(_amounts)) for _ in range(records)]
    return [begin, CREDIT, BRANCH, *writes, "COMMIT"]


def read(connection: Connection, begin: str) -> None:
    connection.execute("SELECT abalance FROM pgbench_accounts WHERE aid = 1")


def statements(connection: Connection, begin: str) -> None:
    for statement in _transaction(begin):
        connection.execute(statement)


def script(connection: Connection, begin: str) -> None:
    connection.execute("; ".join(_transaction(begin)))


def pipeline(connection: Connection, begin: str) -> None:
    with connection.pipeline():
        for statement in _transaction(begin, ROWS):
            connection.execute(statement)


SHAPES: dict[str, Shape] = {
    "A plain read": read,
    "BEGIN, three writes, COMMIT": statements,
    "The same as one script": script,
    f"With {ROWS} rows, in a pipeline": pipeline,
}


def _counts(link: DistantLink, dsn: str, keyed: bool) -> list[int]:
    def run(shape: Shape) -> None:
        shape(connection, f"BEGIN /* pgguard key='{uuid4()}' */" if keyed else "BEGIN")

    with psycopg.connect(dsn, autocommit=True, prepare_threshold=None) as connection:
        return [link.count(partial(run, shape)) for shape in SHAPES.values()]


def trips(rig: Rig) -> str:
    with watched(rig), DistantLink(rig.server.port) as link:
        direct = _counts(link, rig.server.dsn(NAME, NAME, link.port), False)
        rows = [["Directly", *map(str, direct)]]
        for title, policy in POLICIES.items():
            with rig.pgguard(policy=policy, upstream=link.port) as target:
                rows.append([title, *map(str, _counts(link, target.dsn, policies.KEY in policy))])
    return table("Round trips to the server", ["Policy", *SHAPES], rows)
