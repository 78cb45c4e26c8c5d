"""What the journal costs those who use it and those who do not, and how its work grows."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from bench.report import Spread, duration, table
from bench.rig import NAME, Rig
from bench.workloads import Sample, pgbench
from pgguard.schema import watching as triggers

TABLE_ROWS = (5_000, 5_000_000)
CONSERVES = """journal = true
[[profile.check]]
name = "money is conserved"
tables = ["public.pgbench_{rows}"]
conserves = "balance"
"""
TRANSFER = """\\set id random(1, {rows} - 1)
BEGIN;
UPDATE pgbench_{rows} SET balance = balance - 1 WHERE id = :id;
UPDATE pgbench_{rows} SET balance = balance + 1 WHERE id = :id + 1;
END;
"""


@contextmanager
def watched(rig: Rig) -> Iterator[None]:
    """pgbench's tables have the journal's trigger."""
    _change(rig, triggers.Table.to_watch)
    try:
        yield
    finally:
        _change(rig, triggers.Table.to_unwatch)
        rig.server.execute("TRUNCATE pgguard.journal_rows, pgguard.journal_transactions", NAME)


def _change(rig: Rig, statements: Callable[[triggers.Table], list[str]]) -> None:
    with rig.server.connect(NAME) as connection:
        for each in triggers.status(connection)[0]:
            if each.name.startswith("public.pgbench_"):
                if problem := triggers.change(connection, statements(each), lock_timeout=30):
                    raise RuntimeError(f"{each.name}: {problem}")


def _tpcb(rig: Rig, protocol: str) -> float:
    flags = [f"--protocol={protocol}", "--client=16", f"--time={2 * rig.seconds}"]
    report = rig.pgbench(rig.server.dsn(NAME, NAME), *flags)
    return float(re.findall(r"tps = ([\d.]+)", report)[0])


def watching(rig: Rig) -> str:
    rows = []
    for protocol in ("simple", "prepared"):
        plain, triggered = [], []
        for number in range(rig.rounds):
            for is_watched in (False, True) if number % 2 else (True, False):
                if is_watched:
                    with watched(rig):
                        triggered.append(_tpcb(rig, protocol))
                else:
                    plain.append(_tpcb(rig, protocol))
        ratio = Spread.of([some / none for some, none in zip(triggered, plain, strict=True)])
        rates = [f"{median(each):,.0f}" for each in (plain, triggered)]
        rows.append([f"TPC-B, {protocol}", *rates, str(ratio)])
    return table(
        "Transactions a second, straight to Postgres", ["", "Unwatched", "Watched", "Ratio"], rows
    )


def journaling(rig: Rig) -> str:
    rows = []
    with watched(rig), rig.pgguard() as off, rig.pgguard(policy="journal = true\n") as on:
        for protocol in ("simple", "prepared"):
            run = pgbench(f"--protocol={protocol}")
            rates = _paired(rig, [partial(run, rig, off), partial(run, rig, on)])
            ratio = Spread.of([some / none for none, some in zip(*rates, strict=True)])
            rows.append([f"TPC-B, {protocol}", *(f"{median(r):,.0f}" for r in rates), str(ratio)])
    title = (
        "Transactions a second through pgguard, on watched tables,"
        f" with max_connections = {rig.connections}"
    )
    return table(title, ["", "Journal off", "Journal on", "Ratio"], rows)


def conserving(rig: Rig) -> str:
    sizes = [max(2, rig.sized(rows)) for rows in TABLE_ROWS]
    with ExitStack() as stack:
        for rows in sizes:
            stack.enter_context(_balances(rig, rows))
        stack.enter_context(watched(rig))
        runs = []
        for rows in sizes:
            proxy = stack.enter_context(rig.pgguard(policy=CONSERVES.format(rows=rows)))
            runs.append(partial(pgbench(script=TRANSFER.format(rows=rows), clients=1), rig, proxy))
        rates = _paired(rig, runs)
    ratio = Spread.of([small / large for small, large in zip(*rates, strict=True)])
    return table(
        "Time for a transfer under conserves",
        ["", *(f"{rows:,} rows" for rows in sizes), "Ratio"],
        [["Two updates", *(duration(1 / median(each)) for each in rates), str(ratio)]],
    )


@contextmanager
def _balances(rig: Rig, rows: int) -> Iterator[None]:
    name = f"pgbench_{rows}"
    rig.server.execute(
        f"CREATE TABLE {name} AS SELECT generate_series(1, {rows}) AS id, 0 AS balance;"
        f"ALTER TABLE {name} ADD PRIMARY KEY (id), OWNER TO {NAME}",
        NAME,
    )
    try:
        rig.server.execute(f"VACUUM ANALYZE {name}", NAME)
        yield
    finally:
        rig.server.execute(f"DROP TABLE {name}", NAME)


def _paired(rig: Rig, runs: Sequence[Callable[[], Sample]]) -> list[list[float]]:
    """Each one's throughput in every round. The order alternates."""
    rates: list[list[float]] = [[] for _ in runs]
    for number in range(rig.rounds):
        for index, run in sorted(enumerate(runs), key=lambda pair: pair[0] * (-1) ** number):
            rates[index].append(run().throughput)
    return rates
