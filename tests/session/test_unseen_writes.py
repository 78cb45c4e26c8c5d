"""Whether a call counts as a write goes by what it changed, not by a transaction id."""

import pytest
from session.common import keyed, refused, transact

from support.wire import dial

# A sequence takes a transaction id only when it logs its next 32 values.
ROUNDS = 40
GUARDS = {"require_key": {"require_key": True}, "duplicate_window": {"duplicate_window": "10m"}}


@pytest.fixture
def remote(db, new_db, ledger):
    """The database behind the foreign table `payments`."""
    other = new_db()
    db.execute(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER other FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{other.host}', port '{other.port}', dbname '{other.name}');
        CREATE USER MAPPING FOR agent SERVER other
            OPTIONS (user 'agent', password '{other.password}');
        CREATE FOREIGN TABLE payments (amount int) SERVER other OPTIONS (table_name 'credits');
        CREATE FUNCTION pay(int) RETURNS void LANGUAGE sql AS 'INSERT INTO payments VALUES ($1)';
        CREATE FUNCTION raise() RETURNS void LANGUAGE sql
            AS 'UPDATE payments SET amount = amount + 1';
        CREATE FUNCTION paid() RETURNS bigint LANGUAGE sql AS 'SELECT sum(amount) FROM payments'
    """)
    return other


def payments(remote):
    return remote.column("SELECT amount FROM credits")


def test_a_call_that_writes_to_a_foreign_table_needs_a_key(guard, connect, remote):
    client = connect(guard(require_key=True, autocommit_writes="allow"))
    refused(transact(client, "SELECT pay(100)"), "key_required")
    refused(client.sql("SELECT pay(100)"), "key_required")
    transact(client, keyed("SELECT pay(100)")).ok()
    refused(transact(client, keyed("SELECT pay(100)")), "already_applied")
    refused(transact(client, "SELECT raise()"), "key_required")
    assert transact(client, "SELECT paid()").tags == ["COMMIT"]
    assert payments(remote) == [100]


def test_a_call_that_writes_to_a_foreign_table_can_be_a_repeat(guard, connect, remote):
    client = connect(guard(duplicate_window="10m"))
    transact(client, "SELECT pay(100)").ok()
    refused(transact(client, "SELECT pay(100)"), "already_applied")
    assert payments(remote) == [100]


@pytest.mark.parametrize("policy", GUARDS)
def test_drawing_from_a_sequence_needs_no_key_and_is_never_a_repeat(db, guard, ledger, policy):
    db.execute("""
        CREATE SEQUENCE s;
        CREATE FUNCTION next_id() RETURNS bigint LANGUAGE sql AS $$SELECT nextval('s')$$
    """)
    proxy = guard(**GUARDS[policy])
    for extended, draw in (False, "SELECT nextval('s')"), (True, "SELECT next_id()"):
        client = dial(proxy, extended=extended)
        assert {client.sql("BEGIN", draw, "COMMIT").rule for _ in range(ROUNDS)} == {None}, draw
    assert db.value("SELECT last_value FROM s") == 2 * ROUNDS


@pytest.mark.parametrize(
    "write",
    ["CREATE TABLE made ()", "TRUNCATE orders", "PERFORM lo_create(0)", "DELETE FROM orders"],
)
def test_a_call_that_draws_from_a_sequence_and_also_writes_needs_a_key(db, guard, ledger, write):
    db.execute(f"""
        CREATE FUNCTION work() RETURNS void LANGUAGE plpgsql
            AS $$ BEGIN PERFORM nextval('credits_id_seq'); {write}; END $$
    """)
    refused(transact(dial(guard(require_key=True)), "SELECT work()"), "key_required")
    made = "SELECT to_regclass('made'), (SELECT count(*) FROM pg_largeobject_metadata)"
    assert (db.rows(made), db.value("SELECT count(*) FROM orders")) == ([(None, 0)], 3)
