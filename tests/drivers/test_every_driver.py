"""What must hold through each of the seven drivers."""

import json
from contextlib import suppress

import pytest
from drivers.python_clients import DriverError
from drivers.rules import (
    CONSERVED,
    CREDIT,
    DEBIT,
    INSERT,
    MODES,
    REGIONS,
    RIGHT_READ,
    WRONG_READ,
    keyed,
    refused,
)

from support import wait_until


@pytest.mark.parametrize("mode", MODES)
def test_the_rest_of_a_failed_unit_never_commits(db, guard, connect, mode):
    client = connect(guard(autocommit_writes=mode))
    client.begin()
    client.execute(INSERT, 1)
    with pytest.raises(DriverError, match="duplicate key"):
        client.execute(INSERT, 1)
    with refused("transaction_failed"):
        client.execute(INSERT, 2)
    with refused("nothing_committed"):
        client.commit()
    assert db.ids() == []

    client.begin()
    client.execute(INSERT, 3)
    client.commit()
    assert db.ids() == [3]


def test_a_commit_straight_after_the_error_raises(db, guard, connect):
    client = connect(guard())
    client.begin()
    client.execute(INSERT, 1)
    with pytest.raises(DriverError, match=r"duplicate key.*\[pgguard: next=fix"):
        client.execute(INSERT, 1)
    with refused("nothing_committed"):
        client.commit()
    assert db.ids() == []


def test_ordinary_work_commits_and_rolls_back(db, guard, connect):
    client = connect(guard())
    # Enough rounds for each driver to switch to a named statement, which ROLLBACK may drop.
    for number in range(12):
        client.begin()
        client.execute(INSERT, number)
        assert client.execute("SELECT id FROM t WHERE id = $1", number) == [str(number)]
        if number in (7, 9):
            client.rollback()
        else:
            client.commit()
    assert db.ids() == [0, 1, 2, 3, 4, 5, 6, 8, 10, 11]
    assert client.execute("SELECT 'žluťoučký 象'::text") == ["žluťoučký 象"]


def test_a_corrected_read_runs_without_a_rollback(db, guard, connect, driver):
    client = connect(guard())
    client.begin()
    with pytest.raises(DriverError, match='"area" does not exist'):
        client.execute(WRONG_READ)
    wait_until(lambda: db.sessions() == ["idle"], "pgguard's rollback")
    if driver == "pg8000":
        # It distrusts a result that follows the status E, once, when it sent a simple Query.
        with pytest.raises(DriverError, match="in failed transaction block"):
            client.execute(RIGHT_READ)
    assert client.execute(RIGHT_READ) == REGIONS
    client.commit()
    assert db.sessions() == ["idle"]


def test_a_corrected_read_with_a_parameter_runs_at_once(guard, connect):
    client = connect(guard())
    client.begin()
    with pytest.raises(DriverError, match='"area" does not exist'):
        client.execute("SELECT area FROM orders WHERE id = $1", 3)
    assert client.execute("SELECT region FROM orders WHERE id = $1", 3) == ["south"]
    client.rollback()


def test_savepoint_recovery_keeps_the_writes_before_a_failed_read(db, guard, connect):
    client = connect(guard(recovery="savepoint"))
    client.begin()
    client.execute(INSERT, 1)
    with pytest.raises(DriverError, match='"area" does not exist'):
        client.execute(WRONG_READ)
    with pytest.raises(DriverError, match="division by zero"):
        client.execute("SELECT 1 / (id - $1) FROM t", 1)
    client.execute(INSERT, 2)
    client.commit()
    assert db.ids() == [1, 2]


def test_a_lone_write_is_refused_even_once_it_is_prepared(db, guard, connect):
    client = connect(guard())
    with refused("write_outside_transaction"):
        client.execute(INSERT, 100)
    client.begin()
    for number in range(7):
        client.execute(INSERT, number)
    client.commit()
    with refused("write_outside_transaction"):
        client.execute(INSERT, 101)
    assert db.ids() == list(range(7))


def test_a_write_hidden_in_a_function_needs_a_transaction(db, guard, connect):
    db.execute(
        "CREATE FUNCTION put(int) RETURNS int AS 'INSERT INTO t VALUES ($1) RETURNING id'"
        " LANGUAGE sql"
    )
    client = connect(guard())
    with refused("write_outside_transaction"):
        client.execute("SELECT put($1)", 1)
    client.begin()
    assert client.execute("SELECT put($1)", 2) == ["2"]
    client.commit()
    assert db.ids() == [2]


def test_a_keyed_lone_write_is_applied_once(db, guard, connect):
    db.install_ledger()
    client = connect(guard())
    pay = keyed("UPDATE accounts SET balance = balance + $1 WHERE id = 2 RETURNING balance")
    assert client.execute(pay, 25) == ["25"]
    with refused("already_applied"):
        client.execute(pay, 25)
    with refused("key_reused"):
        client.execute(pay, 26)
    assert client.execute("SELECT status FROM pgguard.outcome('job-1')") == ["committed"]
    assert db.balances() == [500, 25]


def test_a_keyed_transaction_is_applied_once(db, guard, connect):
    db.install_ledger()
    client = connect(guard())

    def transfer():
        client.begin()
        client.execute("SET LOCAL pgguard.key = 'transfer-1'")
        client.execute(DEBIT)
        client.execute(CREDIT)

    transfer()
    client.rollback()
    transfer()
    client.commit()
    with refused("already_applied"):
        transfer()
    client.rollback()
    assert db.balances() == [400, 100]


def test_the_duplicate_window_tells_parameters_apart(db, guard, connect):
    db.install_ledger()
    client = connect(guard(duplicate_window="10m"))

    def pay(amount):
        client.begin()
        client.execute("UPDATE accounts SET balance = balance + $1 WHERE id = 2", amount)
        client.commit()

    pay(1)
    pay(10)
    with refused("already_applied"):
        pay(1)
    assert db.balances() == [500, 11]


def test_the_receipt_follows_the_latest_writing_transaction(db, guard, connect):
    client = connect(guard())
    for number, end, outcome in (
        (1, client.commit, "committed"),
        (2, client.rollback, "rolled_back"),
    ):
        client.begin()
        client.execute(INSERT, number)
        end()
        receipt = json.loads(*client.execute("SHOW pgguard.receipt"))
        assert receipt["outcome"] == outcome
        assert [(write["command"], write["rows"]) for write in receipt["writes"]] == [("INSERT", 1)]
    assert db.ids() == [1]


def test_a_check_stops_half_a_transfer_and_passes_a_whole_one(db, guard, connect):
    client = connect(guard(check=[CONSERVED], autocommit_writes="single"))
    client.begin()
    client.execute(DEBIT)
    with refused("check_failed"):
        client.commit()
    with refused("check_failed"):
        client.execute("UPDATE accounts SET balance = $1 WHERE id = 1", 0)
    assert db.balances() == [500, 0]

    client.begin()
    client.execute(DEBIT)
    client.execute(CREDIT)
    client.commit()
    assert db.balances() == [400, 100]


def test_a_batch_is_whole_or_absent(db, guard, connect):
    client = connect(guard())
    with refused("write_outside_transaction"):
        client.execute_many(INSERT, range(600))
    client.begin()
    with pytest.raises(DriverError, match="duplicate key"):
        client.execute_many(INSERT, [*range(300), 0, *range(300, 600)])
    with refused("nothing_committed"):
        client.commit()
    assert db.ids() == []

    client.begin()
    client.execute_many(INSERT, range(600))
    client.commit()
    assert db.ids() == list(range(600))


@pytest.mark.parametrize("policy", [{}, {"max_rows_changed": 5000}], ids=["default", "capped"])
def test_copy_is_whole_or_absent(db, guard, connect, policy):
    client = connect(guard(**policy))
    with refused("write_outside_transaction"):
        client.copy_in("t", range(3))
    client.begin()
    with pytest.raises(DriverError, match="duplicate key"):
        client.copy_in("t", [1, 2, 1])
    with refused("nothing_committed"):
        client.commit()
    assert db.ids() == []

    client.begin()
    client.copy_in("t", range(2000))
    client.commit()
    assert db.ids() == list(range(2000))
    assert sorted(map(int, client.copy_out("t"))) == db.ids()


def test_a_lone_copy_is_checked_before_it_commits(db, guard, connect):
    client = connect(guard(autocommit_writes="single", max_rows_changed=10))
    with refused("too_many_rows"):
        client.copy_in("t", range(11))
    assert db.ids() == []
    client.copy_in("t", range(10))
    assert db.ids() == list(range(10))


def test_a_cursor_pages_through_a_result_but_not_past_the_cap(guard, connect):
    client = connect(guard(max_rows_returned=50))
    client.begin()
    assert client.stream("SELECT generate_series(1, 30)") == [str(n) for n in range(1, 31)]
    client.commit()
    with refused("too_many_rows"):
        client.execute("SELECT generate_series(1, $1::int)", 51)
    assert client.execute(RIGHT_READ) == REGIONS


def test_a_timeout_dooms_the_unit_and_leaves_the_connection_usable(db, guard, connect):
    client = connect(guard(statement_timeout="500ms"))
    client.begin()
    with refused("timeout"):
        client.execute("INSERT INTO t SELECT $1 FROM pg_sleep(60)", 1)
    with refused("nothing_committed"):
        client.commit()

    def read():
        with suppress(DriverError):  # on a loaded machine any statement can take 500 ms
            return client.execute(RIGHT_READ)

    assert wait_until(read) == REGIONS
    assert db.ids() == []


def test_a_read_only_profile_admits_the_driver_and_its_reads(db, guard, connect):
    client = connect(guard(allow=["read"]))
    assert client.execute("SELECT region FROM orders WHERE id = $1", 3) == ["south"]
    client.begin()
    assert client.stream(RIGHT_READ) == REGIONS
    with refused("not_allowed"):
        client.execute(INSERT, 1)
    client.rollback()
    assert db.ids() == []
