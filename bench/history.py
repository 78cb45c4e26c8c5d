"""How the time to read one row's history grows with the journal."""

import time
from statistics import median

from bench.journal import watched
from bench.report import Spread, duration, table
from bench.rig import NAME, Rig
from pgguard.undo import log
from pgguard.undo.model import Connection

JOURNAL_ROWS = (100_000, 10_000_000)
ROWS_EACH = 100  # in a transaction
CHANGES = 10  # of the row that is looked up
READS = 20
RECORD = """
    SET LOCAL pgguard.journal = on;
    UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1;
    SELECT pgguard.seal(NULL, NULL, '{"id": "bench"}',
        format('[[%s, [0, 1, 0], false]]', 'pgbench_accounts'::regclass::oid)::jsonb, 1)
"""
# Updates of other rows of the same table, as the recorder would have stored them.
FILL = """
    WITH records AS (
        INSERT INTO pgguard.journal_transactions
            (holder, began, xid, recorded_at, receipt_id, login, origin, tables, row_count, receipt)
        SELECT n || '@' || extract(epoch FROM at), at, n::text::xid8, at, 'bench-' || n,
            login, origin, tables, %(each)s, receipt
        FROM generate_series(%(first)s::int, %(last)s::int) AS n,
            LATERAL (SELECT now() - n * interval '1 second') AS times (at),
            (SELECT * FROM pgguard.journal_transactions LIMIT 1) AS model
        RETURNING began, xid
    )
    INSERT INTO pgguard.journal_rows (began, xid, changed_at, relation, before, after, row_key)
    SELECT began, xid, began, 'pgbench_accounts'::regclass, format('(%%s,,0,)', aid),
        format('(%%s,,1,)', aid), hashtextextended(format('(%%s)', aid) COLLATE "C", 0)
    FROM records, generate_series(1, %(each)s::int) AS place,
        LATERAL (SELECT 2 + (xid::text::int8 * %(each)s + place) %% 1000000) AS keys (aid)
"""


def _time_to_read(connection: Connection) -> float:
    started = time.perf_counter()
    for _ in range(READS):
        if len(log.entries(connection, "pgbench_accounts", {"aid": "1"})) != CHANGES:
            raise RuntimeError("the row's history is incomplete")
    return (time.perf_counter() - started) / READS


def row_history(rig: Rig) -> str:
    sizes, times, filled = [rig.sized(each) for each in JOURNAL_ROWS], [], 0
    with watched(rig), rig.server.connect(NAME) as connection:
        for _ in range(CHANGES):
            connection.execute(RECORD, prepare=False)
        for size in sizes:
            last = size // ROWS_EACH
            connection.execute(FILL, {"first": filled + 1, "last": last, "each": ROWS_EACH})
            connection.execute("VACUUM ANALYZE pgguard.journal_rows, pgguard.journal_transactions")
            filled = last
            times.append([_time_to_read(connection) for _ in range(rig.rounds)])
    ratio = Spread.of([more / less for less, more in zip(*times, strict=True)])
    return table(
        "Time to read one row's history",
        ["", *(f"{size:,} journal rows" for size in sizes), "Ratio"],
        [[f"{CHANGES} changes", *(duration(median(each)) for each in times), str(ratio)]],
    )
