"""What a large schema costs a transaction that touches little of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median

from bench import policies
from bench.report import Spread, duration, table
from bench.rig import NAME, PGGUARD, Rig, Target
from bench.workloads import KEYED_BEGIN, pgbench
from pgguard.schema.admin import install

TABLES = 7_000
CHECKED_ROWS = 5_000_000
MOST_ROUNDS = 5
TABLES_AT_ONCE = 500
POLICY = f"""{policies.ALL_BUT_CHECKS}
[[profile.check]]
name = "money is conserved"
tables = ["public.entries"]
unchanged = "SELECT sum(amount) FROM public.entries"
[[profile.check]]
name = "no entry is negative"
tables = ["public.entries"]
after = "SELECT NOT EXISTS (SELECT FROM public.entries WHERE amount < 0)"
"""
ONE_ROW = f"{KEYED_BEGIN}INSERT INTO public.notes VALUES (:key);\nEND;\n"


@contextmanager
def _database(rig: Rig, name: str, tables: int, rows: int) -> Iterator[str]:
    rig.server.execute(f"CREATE DATABASE {name} OWNER {NAME}")
    with rig.server.connect(name) as connection:
        install(connection)
        connection.execute(f"SET ROLE {NAME}; CREATE TABLE notes (id bigint)")
        connection.execute(f"CREATE TABLE entries AS SELECT generate_series(1, {rows}) amount")
        for first in range(0, tables, TABLES_AT_ONCE):
            numbers = range(first, min(first + TABLES_AT_ONCE, tables))
            connection.execute(";".join(f"CREATE TABLE t{n} (id int PRIMARY KEY)" for n in numbers))
        connection.execute("RESET ROLE")
        connection.execute("VACUUM ANALYZE")  # or autovacuum would do it during the rounds
    yield name
    rig.server.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _latencies(rig: Rig, target: Target, databases: list[str]) -> list[str]:
    run = pgbench(script=ONE_ROW, clients=1)
    turns: list[tuple[Target, list[float]]] = [
        (replace(target, dsn=rig.server.dsn(name, NAME, target.port, sslmode="disable")), [])
        for name in databases
    ]
    small, large = [latencies for _, latencies in turns]
    for _ in range(min(rig.rounds, MOST_ROUNDS)):
        for each, latencies in turns:
            latencies.append(run(rig, each).latency)
        turns.reverse()
    ratio = Spread.of([more / less for more, less in zip(large, small, strict=True)])
    return [duration(median(small)), duration(median(large)), str(ratio)]


def schema(rig: Rig) -> str:
    tables, checked = rig.sized(TABLES), rig.sized(CHECKED_ROWS)
    with ExitStack() as stack:
        databases = [
            stack.enter_context(_database(rig, "small", 0, 0)),
            stack.enter_context(_database(rig, "large", tables, checked)),
        ]
        pooler = stack.enter_context(rig.pgbouncer(pool_mode="transaction"))
        routes = [
            (PGGUARD, rig.server.port),
            ("pgguard, with PgBouncer in transaction mode behind it", pooler.port),
        ]
        rows = []
        for title, upstream in routes:
            with rig.pgguard(policy=POLICY, upstream=upstream) as target:
                rows.append([title, *_latencies(rig, target, databases)])
    return table(
        "Latency of a one-row transaction that reaches no check, with every guard on,"
        f" on Postgres {rig.server.version}",
        ["", "Empty schema", f"{tables:,} tables, and {checked:,} checked rows", "Ratio"],
        rows,
    )
