"""A check holds while the transaction changes the schema under it, or undoes part of its work."""

import pytest
from session.common import (
    CONSERVED,
    CREDIT,
    DEBIT,
    DUPLICATE,
    UNTOUCHED,
    attempt,
    insert,
    refused,
    transact,
)

from support.wire import dial

POSITIVE = {
    "name": "positive",
    "tables": ["public.parent"],
    "after": "SELECT NOT EXISTS (SELECT FROM public.parent WHERE n < 0)",
}
SAME_SUM = {
    "name": "same sum",
    "tables": ["public.parent"],
    "unchanged": "SELECT sum(n) FROM public.parent",
}
ROUTING = """
    CREATE TABLE parent (n int);
    CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format('CREATE TABLE IF NOT EXISTS %I () INHERITS (parent)', 'child' || NEW.n);
        EXECUTE format('INSERT INTO %I VALUES ($1)', 'child' || NEW.n) USING NEW.n;
        RETURN NULL;
    END $$;
    CREATE TRIGGER route BEFORE INSERT ON parent FOR EACH ROW EXECUTE FUNCTION route()
"""
PARTITIONED = """
    CREATE TABLE parent (n int) PARTITION BY LIST (n);
    CREATE TABLE one PARTITION OF parent FOR VALUES IN (1);
    INSERT INTO parent VALUES (1);
    CREATE TABLE stray AS SELECT -1 AS n
"""
TOTAL = "SELECT sum(balance) FROM accounts"


@pytest.mark.parametrize("check", [POSITIVE, SAME_SUM], ids=["after", "unchanged"])
def test_a_check_sees_a_child_that_a_trigger_creates(db, guard, connect, check):
    db.connect().execute(ROUTING)
    client = connect(guard(check=[check], autocommit_writes="single"))
    refused(transact(client, "INSERT INTO parent VALUES (-1)"), "check_failed")
    refused(client.sql("INSERT INTO parent VALUES (-2)"), "check_failed")
    assert db.column("TABLE parent") == []


@pytest.mark.parametrize("check", [POSITIVE, SAME_SUM], ids=["after", "unchanged"])
def test_a_check_sees_rows_that_arrive_with_a_new_partition(db, guard, connect, check):
    db.connect().execute(PARTITIONED)
    client = connect(guard(check=[check]))
    for unit in (
        ["CREATE TABLE low PARTITION OF parent DEFAULT", "INSERT INTO low VALUES (-1)"],
        [
            "CREATE TABLE mid PARTITION OF parent DEFAULT PARTITION BY LIST (n)",
            "CREATE TABLE low PARTITION OF mid DEFAULT",
            "INSERT INTO low VALUES (-1)",
        ],
        ["ALTER TABLE parent ATTACH PARTITION stray DEFAULT"],
        ["ALTER TABLE parent RENAME TO former", "ALTER TABLE stray RENAME TO parent"],
        ["DROP TABLE parent", "CREATE TABLE parent AS TABLE stray"],
    ):
        reply = transact(client, *unit)
        assert (reply.rule, db.column("TABLE parent")) == ("check_failed", [1]), unit


def test_a_check_sees_rows_that_leave_with_a_partition(db, guard, connect):
    db.connect().execute(PARTITIONED)
    client = connect(guard(check=[SAME_SUM]))
    for sql in "DROP TABLE one", "ALTER TABLE parent DETACH PARTITION one", "TRUNCATE one":
        reply = transact(client, sql)
        assert (reply.rule, db.column("TABLE parent")) == ("check_failed", [1]), sql


def test_a_check_sees_a_child_that_another_session_has_just_created(db, guard, connect):
    db.connect().execute(ROUTING)
    client = connect(guard(check=[POSITIVE]))
    client.each("BEGIN", insert(1))
    db.execute("CREATE TABLE late () INHERITS (parent)")
    client.each("INSERT INTO late VALUES (-1)")
    refused(client.sql("COMMIT"), "check_failed", "I")
    assert db.column("TABLE parent") == []


@pytest.mark.parametrize(
    "detour",
    [
        ["ALTER TABLE accounts ADD note text", "ALTER TABLE accounts DROP note"],
        [
            "ALTER TABLE accounts ALTER balance TYPE bigint",
            "ALTER TABLE accounts ALTER id SET NOT NULL",
        ],
        ["CREATE INDEX richest ON accounts (balance)", "DROP INDEX richest"],
        ["DO $$ BEGIN CLUSTER accounts USING accounts_pkey; END $$"],
        [
            "CREATE TEMP TABLE kept ON COMMIT DROP AS TABLE accounts",
            "TRUNCATE accounts",
            "INSERT INTO accounts TABLE kept",
        ],
        ["CLOSE ALL"],
        ["SAVEPOINT s", "CLOSE ALL", "ROLLBACK TO s"],
        ["SAVEPOINT s", "TRUNCATE accounts", "ROLLBACK TO s"],
        ["SAVEPOINT s", DEBIT, "ROLLBACK TO s", "RELEASE s"],
        ["SAVEPOINT s", insert(1), "SAVEPOINT r", DUPLICATE, "ROLLBACK TO s"],
        ["SAVEPOINT s", "DELETE FROM t", "RELEASE s"],
        ["RESET ALL", "DEALLOCATE ALL", "DISCARD PLANS"],
    ],
    ids=lambda detour: " ".join(detour[-2:])[:40],
)
def test_a_detour_neither_escapes_a_check_nor_fails_sound_work(db, guard, connect, detour):
    client = connect(guard(check=[CONSERVED]))
    for place in range(3):
        for work, rule in ([DEBIT, DEBIT], "check_failed"), ([DEBIT, CREDIT], None):
            unit = [*work[:place], *detour, *work[place:]]
            reply = attempt(client, "BEGIN", *unit, "COMMIT")[-1]
            assert (reply.rule, bool(reply.errors), db.value(TOTAL)) == (rule, bool(rule), 500), (
                unit
            )
    assert db.balances() == [200, 300]


@pytest.mark.parametrize(
    "body", ["TRUNCATE accounts", f"{DEBIT}; EXECUTE 'CLOSE ALL'", "DROP TABLE accounts"]
)
def test_what_a_function_hides_fails_closed(db, guard, body):
    db.execute(f"CREATE FUNCTION hide() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$")
    client = dial(guard(check=[CONSERVED]))
    for unit in ["SELECT hide()"], [insert(1), "SELECT hide()"], [DEBIT, CREDIT, "SELECT hide()"]:
        assert transact(client, *unit).errors, unit
        assert db.balances() == UNTOUCHED


@pytest.mark.parametrize(
    ("move", "table"),
    [
        ("ALTER TABLE shop.child RENAME TO moved", "shop.moved"),
        ("ALTER TABLE shop.child NO INHERIT shop.parent", "shop.child"),
        ("ALTER TABLE shop.parent RENAME TO moved", "shop.child"),
        ("ALTER SCHEMA shop RENAME TO moved", "moved.child"),
    ],
)
def test_a_table_cannot_be_moved_out_of_a_checks_sight(db, guard, move, table):
    db.execute(f"""
        GRANT CREATE ON DATABASE {db.name} TO agent;
        CREATE SCHEMA shop AUTHORIZATION agent
            CREATE TABLE parent (n int) CREATE TABLE child () INHERITS (parent)
    """)
    never = {"name": "never", "tables": ["shop.parent"], "after": "SELECT false"}
    reply = transact(dial(guard(check=[never])), move, f"INSERT INTO {table} VALUES (1)")
    refused(reply, "check_failed", "I")
    assert db.column("TABLE shop.parent") == []
