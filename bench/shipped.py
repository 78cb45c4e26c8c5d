"""The shipped policies as shipped, beside a direct connection and PgBouncer."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from bench import policies
from bench.report import MB, Spread, duration, table
from bench.rig import NAME, PGBOUNCER, PGGUARD, SCALE, Rig, Target, output_of
from bench.workloads import SELECT_ONLY, Run, pgbench
from pgguard.demo.postgres import SUPERUSER

DATABASE = "shipped"
DIRECT = "Direct"
POLICIES = ("writer", "migrations", "analyst")
WIDE_ROWS = 900
LOGINS = 20
DOCUMENTS = """
    CREATE TABLE documents (id int PRIMARY KEY, seen int, body text);
    ALTER TABLE documents ALTER body SET STORAGE EXTERNAL, OWNER TO {owner};
    INSERT INTO documents SELECT n, 0, repeat(md5(n::text), 3200)
        FROM generate_series(1, {rows}) AS n
"""

_amounts = iter(range(1, 2**31))  # so that no transaction repeats another


@contextmanager
def _database(rig: Rig) -> Iterator[None]:
    rig.server.execute(f"CREATE DATABASE {DATABASE} OWNER {NAME}")
    rig.pgbench(rig.server.dsn(DATABASE, NAME), "--initialize", f"--scale={rig.sized(SCALE)}")
    rig.server.execute(DOCUMENTS.format(owner=NAME, rows=rig.sized(WIDE_ROWS)), DATABASE)
    for command in ("ledger", "install"), ("journal", "watch", "public.*"):
        output_of([rig.builds[PGGUARD], *command, "--dsn", rig.server.dsn(DATABASE, SUPERUSER)])
    yield
    rig.server.execute(f"DROP DATABASE {DATABASE} WITH (FORCE)")


def _targets(rig: Rig, stack: ExitStack) -> list[Target]:
    direct = Target(DIRECT, "", os.getpid(), rig.server.port)
    routes = {DIRECT: direct, PGBOUNCER: stack.enter_context(rig.pgbouncer())}
    routes["The default policy"] = stack.enter_context(rig.pgguard())
    for name in POLICIES:
        routes[f"{name}.toml"] = stack.enter_context(rig.pgguard(policy=policies.shipped(name)))
    counted = policies.shipped("writer", "approve_above_rows_per_hour = 1_000_000_000")
    routes["writer.toml, counting the hour"] = stack.enter_context(rig.pgguard(policy=counted))
    return [
        Target(name, rig.server.dsn(DATABASE, NAME, to.port, sslmode="disable"), to.pid, to.port)
        for name, to in routes.items()
    ]


def _write(target: Target, statement: str) -> float:
    """Seconds from BEGIN to the end of COMMIT, on a connection that has done nothing else."""
    with target.connect() as connection:
        started = time.perf_counter()
        for each in ("BEGIN", statement.format(next(_amounts)), "COMMIT"):
            connection.execute(each)
        return time.perf_counter() - started


def _first_write(target: Target) -> float:
    update = "UPDATE pgbench_accounts SET abalance = abalance + {} WHERE aid = 1"
    return median(_write(target, update) for _ in range(LOGINS))


def _wide_update(target: Target) -> float:
    return _write(target, "UPDATE documents SET seen = seen + {} WHERE id > 0")


def _column(
    rig: Rig,
    targets: list[Target],
    measure: Callable[[Target], float],
    show: Callable[[float], str],
) -> dict[str, str]:
    """Ratios are taken round by round, in an order that alternates."""
    figures: dict[str, list[float]] = {target.name: [] for target in targets}
    for number in range(rig.rounds):
        for target in targets[:: (-1) ** number]:
            figures[target.name].append(measure(target))
    direct = figures.pop(DIRECT)
    return {DIRECT: show(median(direct))} | {
        name: str(Spread.of([some / base for some, base in zip(each, direct, strict=True)]))
        for name, each in figures.items()
    }


def _journal_share(rig: Rig, writer: Target) -> str:
    rig.server.execute("TRUNCATE pgguard.journal_rows, pgguard.journal_transactions", DATABASE)
    _wide_update(writer)
    with rig.server.connect(DATABASE) as connection:
        sizes = (
            "SELECT pg_total_relation_size(unnest('{pgguard.journal_rows,documents}'::regclass[]))"
        )
        journal, documents = [size / MB for (size,) in connection.execute(sizes)]
    return f"The wide update's journal takes {journal:.2f} MB, and its table {documents:.0f} MB.\n"


def shipped(rig: Rig) -> str:
    def rate(run: Run, target: Target) -> float:
        return run(rig, target).throughput

    def each_second(figure: float) -> str:
        return f"{figure:,.0f} a second"

    with ExitStack() as stack:
        stack.enter_context(_database(rig))
        readers = _targets(rig, stack)
        writers = [target for target in readers if target.name != "analyst.toml"]
        tpcb, select = pgbench(clients=4), pgbench(SELECT_ONLY, clients=8)
        columns = {
            "TPC-B, 4 clients": _column(rig, writers, partial(rate, tpcb), each_second),
            "Select-only, 8 clients": _column(rig, readers, partial(rate, select), each_second),
            "A connection's first write": _column(rig, writers, _first_write, duration),
            "One column of wide rows": _column(rig, writers, _wide_update, duration),
        }
        share = _journal_share(rig, next(each for each in writers if each.name == "writer.toml"))
    rows = [[to.name, *(each.get(to.name, "") for each in columns.values())] for to in readers]
    title = "As a ratio to a direct connection: throughput in the first two columns, then time"
    return f"{table(title, ['', *columns], rows)}\n{share}"
