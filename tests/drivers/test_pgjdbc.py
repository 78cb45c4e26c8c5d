"""pgjdbc: autosave, batches, query modes, savepoints and large objects."""

import pytest
from drivers.python_clients import DriverError
from drivers.rules import CONSERVED, CREDIT, DEBIT, INSERT, keyed, refused


@pytest.fixture
def driver():
    return "pgjdbc"


@pytest.mark.parametrize("cleanup", ["true", "false"])
@pytest.mark.parametrize("policy", [{}, {"check": [CONSERVED]}], ids=["default", "checked"])
def test_autosave_owns_the_recovery_from_a_server_error(db, guard, connect, policy, cleanup):
    client = connect(guard(**policy), autosave="always", cleanupSavepoints=cleanup)
    client.begin()
    client.execute(INSERT, 1)
    with pytest.raises(DriverError, match="duplicate key"):
        client.execute(INSERT, 1)
    client.execute(INSERT, 2)
    client.commit()
    assert db.ids() == [1, 2]


def test_autosave_cannot_revive_a_refused_transaction(db, guard, connect):
    client = connect(guard(require_where=True), autosave="always")
    client.begin()
    client.execute(DEBIT)
    with refused("missing_where"):
        client.execute("UPDATE accounts SET balance = 0")
    with refused("transaction_failed"):
        client.execute(CREDIT)
    with refused("nothing_committed"):
        client.commit()
    assert db.balances() == [500, 0]


def test_autosave_does_not_erase_the_claim_on_a_key(db, guard, connect):
    db.install_ledger()
    client = connect(guard(), autosave="always")
    client.begin()
    client.execute("SET LOCAL pgguard.key = 'job-1'")
    with pytest.raises(DriverError, match="null value"):
        client.execute("UPDATE accounts SET balance = NULL WHERE id = 1")
    client.execute(DEBIT)
    client.commit()
    assert db.balances() == [400, 0]
    assert client.execute("SELECT status FROM pgguard.outcome('job-1')") == ["committed"]


def test_a_savepoint_undoes_only_what_followed_it(db, guard, connect):
    client = connect(guard())
    client.begin()
    client.execute(INSERT, 1)
    client.savepoint()
    with pytest.raises(DriverError, match="duplicate key"):
        client.execute_many(INSERT, [2, 1])
    client.rollback_to()
    client.execute(INSERT, 3)
    client.commit()
    assert db.ids() == [1, 3]


def test_a_long_batch_in_autocommit_keeps_no_part(db, guard, connect):
    """pgjdbc puts a Sync in about every 256 rows, and Postgres alone commits at each."""
    client = connect(guard(autocommit_writes="single"))
    with refused("multi_statement_write"):
        client.execute_many(INSERT, range(1000))
    assert db.ids() == []


def test_a_rewritten_batch_commits_whole(db, guard, connect):
    client = connect(guard(), reWriteBatchedInserts="true")
    client.begin()
    client.execute_many(INSERT, range(1000))
    client.commit()
    assert db.ids() == list(range(1000))


@pytest.mark.parametrize("mode", ["simple", "extendedForPrepared", "extendedCacheEverything"])
def test_keys_and_checks_work_in_each_query_mode(db, guard, connect, mode):
    db.install_ledger()
    client = connect(guard(check=[CONSERVED]), preferQueryMode=mode)
    client.begin()
    client.execute(keyed(DEBIT))
    with refused("check_failed"):
        client.commit()
    client.begin()
    client.execute(f"{keyed(DEBIT)}; {CREDIT}")
    client.commit()
    client.begin()
    with refused("already_applied"):
        client.execute(keyed(DEBIT))
    client.rollback()
    assert db.balances() == [400, 100]


def test_the_sessions_isolation_level_survives_checks(guard, connect):
    client = connect(guard(check=[CONSERVED]))
    client.serializable()
    client.begin()
    client.execute(INSERT, 1)
    assert client.execute("SHOW transaction_isolation") == ["serializable"]


def test_a_pools_validity_probe_does_not_lift_the_fence(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    client.begin()
    with pytest.raises(DriverError, match="duplicate key"):
        client.execute_many(INSERT, [1, 1])
    assert client.is_valid() == ["true"]
    with refused("transaction_failed"):
        client.execute(INSERT, 2)
    client.rollback()
    assert db.ids() == []


def test_a_large_object_commits_and_rolls_back_with_its_transaction(db, guard, connect):
    client = connect(guard())
    client.begin()
    client.write_large_object("dropped")
    client.rollback()
    client.begin()
    (oid,) = client.write_large_object("kept")
    assert client.read_large_object(oid) == ["kept"]
    client.commit()
    assert db.column("SELECT lo_get(oid) FROM pg_largeobject_metadata") == [b"kept"]
