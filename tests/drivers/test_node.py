"""node-postgres's pool, and the pipelines and transaction blocks of Postgres.js."""

import pytest
from drivers.python_clients import DriverError
from drivers.rules import CONSERVED, CREDIT, DEBIT, MODES, RECORD_TAKEN, RIGHT_READ, refused

node_pg = pytest.mark.parametrize("driver", ["node-pg"])
postgres_js = pytest.mark.parametrize("driver", ["postgres.js"])


@node_pg
def test_a_transaction_through_pool_query_is_not_finished_on_a_new_connection(db, guard, connect):
    """The pool drops a connection on an error, so the rest of the unit arrives outside BEGIN."""
    client = connect(guard())
    client.pool_query("BEGIN")
    client.pool_query(DEBIT)
    with pytest.raises(DriverError, match="duplicate key"):
        client.pool_query(RECORD_TAKEN)
    with refused("write_outside_transaction"):
        client.pool_query(CREDIT)
    assert db.balances() == [500, 0]


@postgres_js
@pytest.mark.parametrize("mode", MODES)
def test_a_pipelined_unit_that_fails_keeps_nothing(db, guard, connect, mode):
    client = connect(guard(autocommit_writes=mode))
    for _ in "described first", "already prepared":
        seen = client.pipeline("BEGIN", DEBIT, RECORD_TAKEN, CREDIT, "COMMIT")
        assert seen == ["ok", "ok", "23505", "25P02", "25P02"]
    assert db.balances() == [500, 0]


@postgres_js
def test_a_refusal_in_a_pipeline_reaches_its_own_query(db, guard, connect):
    client = connect(guard())
    assert client.pipeline(RIGHT_READ, DEBIT, RIGHT_READ) == ["ok", "25P01", "ok"]
    assert db.balances() == [500, 0]


@postgres_js
def test_a_block_survives_a_failed_savepoint_and_is_checked(db, guard, connect):
    client = connect(guard(check=[CONSERVED]))
    with refused("check_failed"):
        client.block(DEBIT)
    with pytest.raises(DriverError, match="duplicate key"):
        client.block(DEBIT, RECORD_TAKEN, CREDIT)
    assert db.balances() == [500, 0]
    assert client.block(DEBIT, f"+{RECORD_TAKEN}", CREDIT) == ["ok", "23505", "ok"]
    assert db.balances() == [400, 100]
