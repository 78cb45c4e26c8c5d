"""Ledgers that the releases filled, upgraded to today's format."""

import psycopg
import pytest

from support import pgguard, release
from support.approvals import request_in
from support.journal import undo, watch
from support.wire import dial

TABLES = {
    "markers": "login, key, fingerprint, holder, recorded_at, receipt",
    "digest_markers": "*",
    "latest_digests": "*",
}
RELEASES = pytest.mark.parametrize("past", [release.FIRST, release.LAST], ids=lambda r: r.commit)
ASKING = {"journal": True, "approve_above_rows": 2, "duplicate_window": "10m"}


def insert(connection, number):
    connection.execute(
        f"BEGIN /* pgguard key='k{number}' */; INSERT INTO t VALUES ({number}); COMMIT"
    )


def contents(db):
    return [
        db.rows(f"SELECT {columns} FROM pgguard.{table} ORDER BY recorded_at")
        for table, columns in TABLES.items()
    ]


def upgrade(db):
    result = pgguard("ledger", "install", "--dsn", db.admin_dsn)
    assert result.stdout.startswith("Upgraded to ledger version 3"), result


@RELEASES
def test_keys_and_windows_hold_and_an_old_replica_fails_closed(db, guard, past):
    past.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    old = guard(env=past.env(), duplicate_window="10m")
    insert(old.connect(), 1)
    debit = "BEGIN; UPDATE accounts SET balance = balance - 100 WHERE id = 1; COMMIT"
    dial(old).sql(debit).ok()
    before = contents(db)

    upgrade(db)

    assert contents(db) == before
    for number in (1, 2):
        with pytest.raises(psycopg.Error, match="ledger_missing"):
            insert(old.connect(), number)
    new = guard(duplicate_window="10m")
    with pytest.raises(psycopg.Error, match="already_applied"):
        insert(new.connect(), 1)
    assert dial(new).sql(debit).rule == "already_applied"
    insert(new.connect(), 2)
    assert (db.ids(), db.balances()) == ([1, 2], [400, 0])


def test_journaled_work_is_undone_and_waiting_requests_are_used(db, guard):
    for command in ("ledger", "install"), ("journal", "watch", "public.*"):
        assert release.LAST.pgguard(*command, "--dsn", db.admin_dsn).returncode == 0
    old = dial(guard(env=release.LAST.env(), **ASKING))
    old.sql("BEGIN; UPDATE accounts SET balance = balance + 7; COMMIT").ok()
    receipt = old.show("receipt")["id"]
    jobs = [f"BEGIN; INSERT INTO t SELECT generate_series({n}, {n + 2}); COMMIT" for n in (1, 4)]
    requests = [request_in(old.sql(job).message) for job in jobs]
    approve = ("approvals", "approve", "--dsn", db.admin_dsn)
    assert release.LAST.pgguard(*approve, requests[0]).returncode == 0

    upgrade(db)

    assert old.sql("BEGIN; DELETE FROM accounts WHERE id = 2; COMMIT").errors
    assert pgguard(*approve, requests[1]).returncode == 0
    new = dial(guard(**ASKING))
    for job in jobs:
        new.sql(job).ok()
    assert new.show("receipt")["undoable"]
    undo(db, receipt)
    assert (db.ids(), db.balances()) == ([1, 2, 3, 4, 5, 6], [500, 0])


@RELEASES
def test_todays_proxy_asks_for_the_upgrade_before_it_trusts_a_key(db, guard, past):
    past.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    with pytest.raises(psycopg.Error, match=r"ledger_missing.*pgguard ledger install"):
        insert(guard().connect(), 1)
    assert db.ids() == []


def test_a_released_ledger_is_pruned_once_it_is_upgraded(db):
    release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    db.execute("INSERT INTO pgguard.markers VALUES ('agent', 'k', 'f', 'h', '2001-01-01')")
    assert "`pgguard ledger install`" in pgguard("ledger", "prune", "--dsn", db.admin_dsn).stderr
    db.install_ledger()
    assert "1 for keys" in pgguard("ledger", "prune", "--dsn", db.admin_dsn).stdout


def test_the_journal_waits_for_the_upgrade_and_a_preview_does_not(db, guard):
    release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    journaled = dial(guard(journal=True))
    work = "BEGIN; INSERT INTO t VALUES (1); {} COMMIT"
    assert journaled.sql("BEGIN; TABLE t; COMMIT").ok().tags[-1] == "COMMIT"
    assert journaled.sql(work.format("")).rule == "journal_missing"
    previewed = dial(guard(duplicate_window="10m")).sql(work.format("SHOW pgguard.preview;"))
    assert "This would insert 1 row in public.t." in previewed.message
    watch(db)
    journaled.sql(work.format("")).ok()
    assert db.ids() == [1]
    undo(db, journaled.show("receipt")["id"])
    assert db.ids() == []
