"""psycopg 3: transaction blocks, pipelines, pools and cancellation."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import psycopg_pool
import pytest
from drivers.rules import CONSERVED, CREDIT, DEBIT, RIGHT_READ, WRONG_READ, keyed, refused

from support import wait_until


def insert(connection, *ids):
    for number in ids:
        connection.execute("INSERT INTO t VALUES (%s)", [number])


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize("recovery", ["rollback", "savepoint"])
def test_a_failed_nested_block_undoes_only_itself(db, guard, autocommit, recovery):
    connection = guard(recovery=recovery).connect(autocommit=autocommit)
    with connection.transaction():
        insert(connection, 1)
        with connection.transaction():
            insert(connection, 2)
            with pytest.raises(psycopg.errors.UniqueViolation), connection.transaction():
                insert(connection, 3, 1)
        insert(connection, 4)
    assert db.ids() == [1, 2, 4]


def test_a_refusal_in_a_nested_block_dooms_the_outer_one(db, guard):
    connection = guard(require_where=True).connect()
    with refused("nothing_committed"), connection.transaction():
        insert(connection, 1)
        with refused("missing_where"), connection.transaction():
            connection.execute("DELETE FROM orders")
    assert db.ids() == []
    assert db.value("SELECT count(*) FROM orders") == 3


def test_a_transaction_block_commits_after_a_recovered_read(db, guard):
    connection = guard().connect(autocommit=False)
    with pytest.raises(psycopg.errors.UndefinedColumn):
        connection.execute(WRONG_READ)
    connection.execute(RIGHT_READ)
    connection.rollback()
    with connection.transaction():
        insert(connection, 1)
    assert db.ids() == [1]


def test_a_pipelined_transaction_is_checked_at_its_commit(db, guard):
    connection = guard(check=[CONSERVED]).connect()
    with refused("check_failed"), connection.pipeline(), connection.transaction():
        connection.execute(DEBIT)
    assert db.balances() == [500, 0]
    with connection.pipeline(), connection.transaction():
        connection.execute(DEBIT)
        connection.execute(CREDIT)
    assert db.balances() == [400, 100]


def test_a_pipeline_of_lone_writes_keeps_none(db, guard):
    connection = guard(autocommit_writes="single").connect()
    with refused("multi_statement_write"), connection.pipeline():
        insert(connection, 1, 2)
    assert db.ids() == []


def test_a_pipeline_gives_results_before_its_sync(guard):
    connection = guard().connect()
    with connection.pipeline():
        for number in range(3):
            # A fetch sends Flush and waits.
            row = connection.execute("SELECT %s, has_table_privilege('t', 'SELECT')", [number])
            assert row.fetchone() == (number, True)


def test_a_keyed_pipeline_is_applied_once(db, guard):
    db.install_ledger()
    connection = guard().connect(autocommit=False)

    def transfer():
        with connection.pipeline():
            connection.execute(keyed(DEBIT))
            connection.execute(CREDIT)
            connection.commit()

    transfer()
    with refused("already_applied"):
        transfer()
    connection.rollback()
    assert db.balances() == [400, 100]


def test_a_key_in_the_dsn_covers_a_script(db, guard):
    db.install_ledger()
    dsn = guard().dsn_for(options="-c pgguard.key=nightly")

    def script():
        with psycopg.connect(dsn) as connection:
            connection.execute(CREDIT)

    script()
    with refused("already_applied"):
        script()
    assert db.balances() == [500, 100]


def test_the_chosen_isolation_level_survives_checks(guard):
    connection = guard(check=[CONSERVED]).connect(autocommit=False)
    connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    insert(connection, 1)
    assert connection.execute("SHOW transaction_isolation").fetchone() == ("serializable",)


def test_a_receipt_can_be_prepared_and_read_in_binary(guard):
    connection = guard().connect()
    for end, outcome in ("COMMIT", "committed"), ("ROLLBACK", "rolled_back"):
        connection.execute(f"BEGIN; {CREDIT}; {end}")
        (text,) = connection.execute("SHOW pgguard.receipt", prepare=True, binary=True).fetchone()
        assert f'"{outcome}"' in text


def test_a_pool_gets_back_a_clean_connection_after_a_failure(db, guard):
    check = psycopg_pool.ConnectionPool.check_connection

    def reset(connection):
        connection.autocommit = True
        connection.execute("DISCARD ALL")
        connection.autocommit = False

    with psycopg_pool.ConnectionPool(guard().dsn, min_size=1, check=check, reset=reset) as pool:
        with pytest.raises(psycopg.errors.UniqueViolation), pool.connection() as first:
            insert(first, 1, 1)
        with pool.connection() as second:
            insert(second, 2)
    assert second is first
    assert db.ids() == [2]


def test_a_cancelled_write_cannot_be_committed(db, guard):
    connection = guard().connect(autocommit=False)
    insert(connection, 1)
    with ThreadPoolExecutor() as threads:
        sleeper = threads.submit(connection.execute, "SELECT pg_sleep(60)")
        sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        wait_until(lambda: db.value(f"{sleeping} AND datname = current_database()"))
        connection.cancel_safe()
        assert isinstance(sleeper.exception(), psycopg.errors.QueryCanceled)
    with refused("nothing_committed"):
        connection.commit()
    assert db.ids() == []


def test_two_phase_commit_runs_under_the_default_policy(db, guard):
    connection = guard().connect(autocommit=False)
    connection.tpc_begin(db.name)
    insert(connection, 1)
    connection.tpc_prepare()
    assert db.ids() == []
    connection.tpc_commit()
    assert db.ids() == [1]
