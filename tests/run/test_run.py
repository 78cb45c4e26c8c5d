"""`pgguard run` through a real proxy."""

import json
import signal
import subprocess

import pytest

from support import PGGUARD, incident, pgguard, psql, wait_until
from support.link import TO_CLIENT, TO_SERVER, Link

MIGRATION = incident(3)
ONCE = [525, 25]
NEVER = [500, 0]
SLOW_COMMIT = """
    CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER pause AFTER UPDATE ON accounts INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION pause();
    SELECT pg_advisory_lock(1)
"""


@pytest.fixture(autouse=True)
def _ledger(db):
    db.install_ledger()


@pytest.fixture
def job(tmp_path):
    def write(content):
        (tmp_path / "job.sql").write_bytes(content)
        return tmp_path / "job.sql"

    return write


def start(dsn, file=MIGRATION, *flags):
    return subprocess.Popen([*PGGUARD, "run", "--dsn", dsn, *flags, file], stdout=subprocess.PIPE)


def finish(process):
    report = json.loads(process.communicate(timeout=100)[0])
    return process.returncode, report["outcome"], report


def run(*arguments):
    return finish(start(*arguments))


def migrate_with_psql(dsn):
    return psql(dsn, "-1", "-v", "ON_ERROR_STOP=1", "-f", MIGRATION)


def assert_applied_once(db):
    assert (db.balances(), db.value("SELECT count(*) FROM credits")) == (ONCE, 2)


def test_a_keyed_migration_is_applied_once_across_a_proxy_restart(db, guard):
    proxy = guard(private=True)
    dsn = proxy.dsn_for(options="-c pgguard.key=migration-3")
    assert migrate_with_psql(dsn).returncode == 0
    proxy.restart()
    assert "pgguard[already_applied]" in migrate_with_psql(dsn).stderr
    assert_applied_once(db)


def test_a_migration_with_no_key_is_applied_once_within_the_window(db, guard):
    dsn = guard(duplicate_window="10m").dsn
    assert migrate_with_psql(dsn).returncode == 0
    assert "pgguard[already_applied]" in migrate_with_psql(dsn).stderr
    assert_applied_once(db)


def test_a_file_is_applied_once_however_it_is_saved_again(db, guard, job):
    dsn = guard().dsn
    status, outcome, first = run(dsn)
    assert (status, outcome) == (0, "committed")
    assert [write["rows"] for write in first["writes"]] == [2, 2]
    resaved = b"\xef\xbb\xbf\r\n" + MIGRATION.read_bytes().replace(b"\n", b"\r\n") + b"\r\n \r\n"
    status, outcome, second = run(dsn, job(resaved))
    assert (status, outcome, second["original"]["id"]) == (0, "already_applied", first["id"])
    assert_applied_once(db)


def test_a_key_stays_text_and_covers_the_whole_file(db, guard, job):
    dsn, key = guard().dsn, "it's */ DELETE FROM accounts; /* 100% \\ é --"
    assert run(dsn, MIGRATION, "--key", key)[:2] == (0, "committed")
    assert db.column("SELECT key FROM pgguard.markers") == [key]
    status, _, report = run(dsn, job(MIGRATION.read_bytes() + b"DELETE FROM credits"), "--key", key)
    assert (status, report["error"]["rule"]) == (3, "key_reused")
    assert_applied_once(db)


def test_a_failed_file_keeps_nothing_and_leaves_its_key_free(db, guard, job):
    dsn = guard().dsn
    file = job(b"BEGIN;\n/* pgguard key='k' */ INSERT INTO t VALUES (1);\nTABLE later;\nCOMMIT;")
    status, outcome, report = run(dsn, file)
    assert (status, outcome, db.ids()) == (1, "rolled_back", [])
    assert (report["key"], report["error"]["sqlstate"], report["error"]["line"]) == (
        "k",
        "42P01",
        3,
    )
    db.execute("CREATE TABLE later ()")
    assert run(dsn, file)[:2] == (0, "committed")
    assert db.ids() == [1]


def test_a_failure_at_commit_is_rolled_back_and_a_failed_check_is_refused(db, guard, job):
    db.execute("ALTER TABLE credits ADD UNIQUE (amount) INITIALLY DEFERRED")
    check = {
        "name": "t stays empty",
        "tables": ["public.t"],
        "after": "SELECT count(*) = 0 FROM public.t",
    }
    dsn = guard(check=[check]).dsn
    assert run(dsn)[:2] == (1, "rolled_back")
    assert run(dsn, job(b"INSERT INTO t VALUES (1)"))[:2] == (3, "rolled_back")
    assert (db.balances(), db.ids()) == (NEVER, [])


def test_a_file_that_only_reads_shows_no_earlier_receipt(guard, job):
    dsn = guard().dsn
    run(dsn)
    status, outcome, report = run(dsn, job(b"SELECT 1"))
    assert (status, outcome, report["writes"]) == (0, "committed", [])


def test_nothing_runs_where_the_key_would_be_ignored(db, guard):
    for dsn, cause in [(db.dsn, "not lead to a pgguard"), (guard(mode="observe").dsn, "observe")]:
        result = pgguard("run", "--dsn", dsn, MIGRATION)
        assert result.returncode == 2
        assert cause in result.stderr
    assert db.balances() == NEVER


@pytest.mark.parametrize(
    ("marker", "direction", "status", "balances"),
    [
        (b"INSERT INTO credits", TO_SERVER, 1, NEVER),
        (b"COMMIT\0", TO_SERVER, 1, NEVER),
        (b"COMMIT\0", TO_CLIENT, 0, ONCE),
        (b"SHOW pgguard.receipt", TO_SERVER, 0, ONCE),
    ],
)
def test_a_cut_connection_is_reported_truly(db, guard, marker, direction, status, balances):
    unchanged = {"name": "n", "tables": ["public.t"], "unchanged": "SELECT count(*) FROM public.t"}
    with Link(guard(require_key=True, check=[unchanged]).port) as link:
        trap = link.cut_at(marker, direction)
        assert run(db.dsn_for(port=link.port))[0] == status
        trap.wait()
    assert db.balances() == balances


def test_a_commit_that_outlives_the_proxys_connection_is_waited_for(db, guard):
    db.execute(SLOW_COMMIT)
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}")
        process = start(proxy.dsn)
        wait_until(db.blocked, "the commit to start")
        link.cut()
        wait_until(lambda: len(proxy.audit()) >= 2, "the ledger to be asked")
        db.execute("SELECT pg_advisory_unlock(1)")
        assert finish(process)[:2] == (0, "committed")
    assert_applied_once(db)


@pytest.mark.parametrize(("key", "status"), [("same", 0), ("other", 3)])
def test_a_cut_second_run_is_not_taken_for_the_first(db, guard, job, key, status):
    proxy = guard()
    first = MIGRATION if key == "same" else job(b"INSERT INTO t VALUES (1)")
    run(proxy.dsn, first, "--key", "k")
    with Link(proxy.port) as link:
        link.cut_at(b"INSERT INTO credits", TO_SERVER)
        answer = run(db.dsn_for(port=link.port), MIGRATION, "--key", "k")
    assert answer[:2] == (status, "already_applied" if key == "same" else "rolled_back")
    assert db.balances() == (ONCE if key == "same" else NEVER)


def test_a_silent_commit_with_no_ledger_in_reach_is_unknown(db, guard):
    proxy = guard()
    with Link(proxy.port) as link:
        trap = link.silence_at(b"COMMIT\0", TO_CLIENT)
        process = start(db.dsn_for(port=link.port), MIGRATION, "--timeout", "2s")
        trap.wait()
        link.refusing = True
        assert finish(process)[:2] == (4, "unknown")
    assert run(proxy.dsn)[:2] == (0, "already_applied")
    assert_applied_once(db)


def test_sigterm_before_the_commit_still_gives_a_report(db, guard):
    holder = db.connect(autocommit=False)
    holder.execute("LOCK accounts")
    process = start(guard().dsn)
    wait_until(db.blocked, "the file to run")
    process.send_signal(signal.SIGTERM)
    status, outcome, report = finish(process)
    assert (status, outcome, report["error"]["message"]) == (1, "rolled_back", "interrupted")
    holder.close()
    wait_until(lambda: db.sessions() == [], "the transaction to end")
    assert db.balances() == NEVER


def test_a_preview_keeps_nothing_and_leaves_the_key_free(db, guard, job):
    dsn = guard(max_rows_changed=100).dsn
    status, outcome, report = run(dsn, MIGRATION, "--preview")
    assert (status, outcome, db.balances()) == (0, "rolled_back", NEVER)
    assert "update 2 rows in public.accounts" in report["preview"]["message"]
    assert report["preview"]["rows_changed"] == 4
    assert run(dsn, job(b"SELECT 1 / 0"), "--preview")[:2] == (1, "rolled_back")
    assert run(dsn)[:2] == (0, "committed")
    assert run(dsn, MIGRATION, "--preview")[:2] == (0, "already_applied")
    assert db.balances() == ONCE
