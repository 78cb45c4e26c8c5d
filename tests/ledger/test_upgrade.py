"""A ledger that the release wrote, and the release on today's ledger."""

import psycopg
import pytest

from support import pgguard, release
from support.journal import undo, watch
from support.wire import dial

TABLES = ["markers", "digest_markers", "latest_digests"]


def insert(connection, number):
    connection.execute(
        f"BEGIN /* pgguard key='k{number}' */; INSERT INTO t VALUES ({number}); COMMIT"
    )


def contents(db):
    return [db.rows(f"SELECT * FROM pgguard.{table} ORDER BY recorded_at") for table in TABLES]


def test_a_released_ledger_upgrades_whole_while_the_released_proxy_works(db, guard):
    assert "version 1" in release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn).stdout
    proxy = guard(env=release.FIRST.env(), duplicate_window="10m")
    insert(proxy.connect(), 1)
    working = proxy.connect()
    working.execute("BEGIN /* pgguard key='k2' */; INSERT INTO t VALUES (2)")
    before = contents(db)

    result = pgguard("ledger", "install", "--dsn", db.admin_dsn)

    assert result.stdout.startswith("Upgraded to ledger version 3")
    assert contents(db) == before
    working.execute("COMMIT")
    insert(working, 3)
    for number in (1, 2, 3):
        with pytest.raises(psycopg.Error, match="already_applied"):
            insert(proxy.connect(), number)
    assert db.ids() == [1, 2, 3]


def test_todays_proxy_honours_the_keys_of_a_ledger_that_was_not_upgraded(db, guard):
    release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    insert(guard(env=release.FIRST.env()).connect(), 1)
    proxy = guard(duplicate_window="10m")
    insert(proxy.connect(), 2)
    for number in (1, 2):
        with pytest.raises(psycopg.Error, match="already_applied"):
            insert(proxy.connect(), number)
    assert db.ids() == [1, 2]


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
