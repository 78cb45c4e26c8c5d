"""What the journal tells the proxy about the open transaction."""

import re
from decimal import Decimal

import psycopg
import pytest
from drivers.pgbouncer import start_pgbouncer

from pgguard.policy.commit.undoing import why_not_undoable
from pgguard.schema import calls
from pgguard.undo import history, runner
from support import release
from support.journal import Journaled, Proxied, add_approver, undo, watch

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


def recorded_rows(db):
    return db.value("SELECT count(*) FROM pgguard.journal_rows")


@pytest.mark.parametrize("level", LEVELS)
def test_counts_hold_cascades_and_leave_out_what_was_rolled_back(db, agent, level):
    agent.begin(
        "DELETE FROM customers WHERE id = 1",
        "SAVEPOINT s; DELETE FROM orders; ROLLBACK TO s",
        "DO $$ BEGIN DELETE FROM orders; RAISE 'no'; EXCEPTION WHEN OTHERS THEN END $$",
        "UPDATE customers SET name = 'B', updated_at = 1 WHERE id = 2",
        "UPDATE customers SET updated_at = 0",
        "INSERT INTO t VALUES (1); DELETE FROM t",
        level=level,
    )
    evidence = agent.evidence()
    assert {t.name: (t.by_action(), t.columns, t.is_exact()) for t in evidence.tables} == {
        "public.customers": ({"update": 1, "delete": 1}, ["name"], True),
        "public.orders": ({"delete": 3}, [], True),
        "public.t": ({}, [], True),
    }
    assert (agent.gather()[1], why_not_undoable(evidence)) == (True, None)
    xid = agent.execute("SELECT pg_current_xact_id()::text").fetchone()[0]
    assert evidence.transaction_id == xid


def test_a_transaction_that_only_reads_gets_no_id_and_stores_nothing(db, agent):
    agent.begin("SET TRANSACTION READ ONLY", "TABLE orders", level="SERIALIZABLE")
    evidence = agent.evidence()
    assert (evidence.transaction_id, evidence.tables) == ("", [])
    assert agent.sum_change("total", "public.orders")[0]
    assert agent.sample() == []
    assert agent.execute("SELECT pg_current_xact_id_if_assigned()").fetchone() == (None,)


def test_recording_ends_with_its_transaction(db, agent):
    agent.commit("INSERT INTO t VALUES (1)")
    agent.execute("INSERT INTO t VALUES (2)")
    db.execute("INSERT INTO t VALUES (3)")
    assert recorded_rows(db) == 1


def test_recording_can_start_before_the_isolation_level_is_chosen(db, agent):
    agent.execute("BEGIN")
    agent.execute(calls.RESUME_RECORDING)
    agent.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; INSERT INTO t VALUES (1); COMMIT")
    assert recorded_rows(db) == 1


@pytest.mark.parametrize("released", [False, True])
def test_starting_fails_recognisably_without_a_journal(db, released):
    if released:
        release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    with pytest.raises(psycopg.Error) as caught:
        Journaled(db.connect()).commit()
    assert caught.value.sqlstate in calls.MISSING_SQLSTATES


@pytest.mark.parametrize("level", LEVELS[::2])
@pytest.mark.parametrize(
    "statements",
    [
        "RESET ALL; DELETE FROM orders",
        "RESET ALL; DELETE FROM orders; SET LOCAL pgguard.journal = on",
        """DO $$ BEGIN
            PERFORM set_config('pgguard.journal', 'off', true);
            DELETE FROM orders;
            PERFORM set_config('pgguard.journal', 'on', true), pg_advisory_unlock_all();
        END $$""",
    ],
)
def test_a_row_that_changed_while_recording_was_off_is_noticed(agent, statements, level):
    agent.begin("INSERT INTO t VALUES (1)", statements, level=level)
    assert not agent.gather()[1]
    assert not agent.tables()["public.orders"].is_exact()


def test_an_unrecorded_row_that_was_rolled_back_does_not_count(agent):
    undone = "SAVEPOINT s; RESET ALL; DELETE FROM orders; ROLLBACK TO s"
    assert agent.commit(undone, "INSERT INTO t VALUES (1)")["undoable"]


@pytest.mark.parametrize("afterwards", ["SELECT", "INSERT INTO t VALUES (2)"])
def test_a_serializable_transaction_cannot_hide_rows_by_moving_its_head(agent, afterwards):
    agent.begin("INSERT INTO t VALUES (1)", level="SERIALIZABLE")
    (head,) = agent.execute("SHOW pgguard.journal_head").fetchone()
    agent.execute(f"DELETE FROM orders; SET LOCAL pgguard.journal_head = '{head}'; {afterwards}")
    assert not agent.gather()[1]


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        (
            "ALTER TABLE t DISABLE TRIGGER USER; INSERT INTO t VALUES (1);"
            "ALTER TABLE t ENABLE TRIGGER USER",
            "public.t was created, altered, truncated or locked",
        ),
        ("CREATE TABLE fresh (id int PRIMARY KEY)", "public.fresh was created"),
        ("DROP TABLE t", "it dropped or rebuilt a relation"),
        ("INSERT INTO unwatched VALUES (1)", "public.unwatched is not watched"),
    ],
)
def test_work_that_cannot_be_undone_says_why(db, agent, guard, cli, statements, reason):
    db.execute("CREATE TABLE unwatched (id int)")
    receipt = Proxied(guard(journal=True).connect()).commit("DELETE FROM orders", statements)
    assert reason in receipt["why_not"]
    result = cli("undo", receipt["id"], "--yes")
    assert (result.exit_code, reason in result.stderr) == (1, True)
    assert db.rows("TABLE orders") == []


def test_temporary_tables_sequences_and_row_locks_leave_work_undoable(db, agent):
    db.execute("CREATE SEQUENCE numbers; CREATE VIEW v AS TABLE t; CREATE TABLE unwatched (a int)")
    assert agent.commit(
        "CREATE TEMP TABLE scratch (id serial PRIMARY KEY, a text); INSERT INTO scratch VALUES (1)",
        "INSERT INTO v VALUES (nextval('numbers')); DELETE FROM unwatched; TABLE orders FOR UPDATE",
    )["undoable"]


@pytest.mark.parametrize(
    "change", ["ALTER TABLE t ADD note text", "ALTER TABLE t DISABLE TRIGGER pgguard_journal"]
)
def test_a_table_altered_after_the_snapshot_counts_as_unrecorded(db, agent, change):
    agent.begin(level="REPEATABLE READ")
    db.execute(change)
    assert not agent.commit("INSERT INTO t VALUES (1)")["undoable"]


def test_an_alteration_that_was_rolled_back_is_no_hindrance(db, agent):
    db.execute("BEGIN; ALTER TABLE t ADD note text; ROLLBACK")
    assert agent.begin(level="REPEATABLE READ").commit("INSERT INTO t VALUES (1)")["undoable"]


def test_serializable_transactions_on_different_rows_do_not_abort_one_another(db, agent):
    clients = [Journaled(db.connect()).begin(level="SERIALIZABLE") for _ in range(3)]
    for offset in (0, 10):
        for number, client in enumerate(clients):
            client.execute(f"INSERT INTO t VALUES ({number + offset})")
            assert client.gather()[1]
            assert client.sum_change("id", "public.t")[2] is None
            assert client.sample()
    receipts = [client.commit() for client in clients[:-1]]
    locked = "SELECT relation::regclass::text FROM pg_locks WHERE mode = 'SIReadLock'"
    assert [name for name in db.column(locked) if re.search("journal_(rows|trans)", name)] == []
    undo(db, receipts[0]["id"], clients[-1].commit()["id"])
    assert db.ids() == [1, 11]


def test_a_sum_follows_partitions_children_and_every_kind_of_number(db):
    db.execute("""
        CREATE DOMAIN amount AS numeric;
        CREATE TABLE p (id int, v amount) PARTITION BY RANGE (id);
        CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
        CREATE TABLE p2 (v amount, id int); ALTER TABLE p ATTACH PARTITION p2 DEFAULT;
        CREATE TABLE "Cash" (note text, v money); CREATE TABLE till () INHERITS ("Cash");
        INSERT INTO p VALUES (1, 5000), (2, 'NaN'), (3, NULL)
    """)
    watch(db)
    agent = Journaled(db.connect()).begin("UPDATE p SET id = id + 10")
    assert agent.sum_change("v")[:2] == (True, 0)
    agent.execute("UPDATE p SET v = v - 1000.25 WHERE id = 11")
    assert agent.sum_change("v")[:2] == (False, Decimal("-1000.25"))
    agent.execute("""INSERT INTO till VALUES ('a,"b', 2000.25), (NULL, -1000)""")
    assert agent.sum_change("v")[:2] == (True, 0)


@pytest.mark.parametrize(
    ("column", "table", "statement", "problem"),
    [
        ("nothing", "public.orders", "DELETE FROM orders", "no_column"),
        ("name", "public.customers", "DELETE FROM customers", "not_a_number"),
    ],
)
def test_a_sum_that_cannot_be_known_says_why(db, agent, column, table, statement, problem):
    db.execute("CREATE TABLE unwatched (id int)")
    assert agent.begin(statement).sum_change(column, table) == (None, None, problem, table)
    assert problem in calls.SUM_PROBLEMS


def test_a_sample_shows_twenty_net_rows_of_each_table(agent):
    agent.begin(
        "INSERT INTO t SELECT generate_series(1, 30)",
        "UPDATE customers SET name = 'first' WHERE id = 1",
        r"""UPDATE customers SET name = 'a "b", \' || repeat('x', 300) WHERE id = 1""",
        "UPDATE customers SET email = NULL WHERE id = 1",
    )
    customers, t = agent.sample()
    assert (t["table"], t["key"], len(t["rows"])) == ("public.t", ["id"], 20)
    before = {"id": "1", "name": "Ann", "email": "a@x"}
    after = before | {"name": 'a "b", \\' + "x" * 300, "email": None}
    assert customers["rows"] == [{"action": "update", "before": before, "after": after}]


def test_it_all_works_through_a_transaction_pooler(db, agent, shop):
    add_approver(db, "agent")
    before = shop()
    with start_pgbouncer(db.server, "transaction") as port:
        pooled, bystander = Journaled(db.connect(port=port)), db.connect(port=port)
        receipt = pooled.commit("DELETE FROM customers")
        bystander.execute("INSERT INTO t VALUES (1)")  # on the same server connection
        assert recorded_rows(db) == 9
        assert pooled.commit("INSERT INTO t VALUES (2)")["undoable"]
        work = history.find(bystander, receipt["id"])
        assert runner.apply(bystander, [work]).state == "undone"
    assert (shop(), db.ids()) == (before, [1, 2])
