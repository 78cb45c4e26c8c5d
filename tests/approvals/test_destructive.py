"""What counts as destructive, by the text and by the server's evidence."""

import re

import pytest
from session.common import refused, transact

from support import wait_until
from support.approvals import request_in
from support.wire import dial

SCHEMA = """
    CREATE TYPE mood AS ENUM ('fine');
    CREATE TYPE pair AS (a int, b int);
    CREATE TABLE old (id int PRIMARY KEY, name varchar(5), "Mood" mood, price numeric(9, 2));
    INSERT INTO old VALUES (1, 'one', 'fine', 1.25);
    CREATE TABLE bare (id int);
    CREATE TABLE parts (id int) PARTITION BY LIST (id);
    CREATE TABLE part PARTITION OF parts DEFAULT;
    INSERT INTO parts VALUES (1);
    CREATE SCHEMA spare;
    CREATE TABLE housing (name varchar(5)); INSERT INTO housing VALUES ('one');
    CREATE MATERIALIZED VIEW totals AS SELECT 1;
    CREATE TABLE secured (id int); ALTER TABLE secured ENABLE ROW LEVEL SECURITY;
    ALTER TABLE secured FORCE ROW LEVEL SECURITY;
    CREATE POLICY only_one ON secured AS RESTRICTIVE USING (id = 1);
    CREATE FUNCTION discard() RETURNS void LANGUAGE sql AS 'DROP TABLE housing';
    CREATE VIEW discarding AS SELECT discard()::text;
    CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'TRUNCATE old';
    CREATE VIEW innocent AS SELECT wipe()::text;
    ANALYZE old
"""
RETYPED = "change the type of column public.old."
DESTRUCTIVE = {
    "DROP TABLE old": ["drop table public.old"],
    "DROP TABLE parts": ["drop table public.part", "drop table public.parts"],
    "DROP SCHEMA spare": ["drop schema spare"],
    "TRUNCATE old": ["truncate public.old"],
    "TRUNCATE parts": ["truncate public.part"],
    "ALTER TABLE old DROP name": ["drop column public.old.name"],
    "ALTER TYPE pair DROP ATTRIBUTE b": ["drop column public.pair.b"],
    "DROP TYPE mood CASCADE": ['drop column public.old."Mood"'],
    "ALTER TABLE old ALTER id TYPE bigint": [RETYPED + "id"],
    "ALTER TABLE old ALTER price TYPE numeric(9, 0)": [RETYPED + "price"],
    "ALTER TABLE old ALTER id TYPE int USING 0": [RETYPED + "id"],
    "ALTER TABLE old ALTER id TYPE int USING 0, ALTER id SET DEFAULT 1": [RETYPED + "id"],
    "ALTER TABLE old ALTER name TYPE varchar(9) USING ''": [RETYPED + "name"],
    "ALTER TABLE old ALTER name TYPE varchar(4)": [RETYPED + "name"],
    "DO $$ BEGIN ALTER TABLE old ALTER id TYPE int USING 0; END $$": [RETYPED + "id"],
    "ALTER TABLE old RENAME TO new; DROP TABLE new; CREATE TABLE old ()": ["drop table public.old"],
    "TRUNCATE old; INSERT INTO old VALUES (2); ALTER TABLE old ADD n serial": [
        "truncate public.old"
    ],
    "DO $$ BEGIN EXECUTE 'DR' || 'OP TABLE old'; END $$": ["drop table public.old"],
    "DO $$ BEGIN DROP SCHEMA spare; END $$": ["drop schema spare"],
    "DO $$ BEGIN ALTER TABLE old DROP name, ADD name text; END $$": ["drop column public.old.name"],
    "DO $$ BEGIN ALTER TABLE old ALTER name TYPE text; END $$": [RETYPED + "name"],
    "DO $$ BEGIN TRUNCATE old; ALTER TABLE old ADD n serial; END $$": ["truncate public.old"],
    "SELECT wipe()": ["truncate public.old"],
    "INSERT INTO bare VALUES (1); TABLE innocent": ["truncate public.old"],
    "SAVEPOINT s; INSERT INTO bare VALUES (1); ROLLBACK TO s; DROP TABLE bare": [
        "drop table public.bare"
    ],
    "DELETE FROM old": ["delete every row of public.old"],
    "WITH w AS (UPDATE old SET name = '' WHERE true) SELECT": ["update every row of public.old"],
    "ALTER TABLE old ADD n int; UPDATE old SET n = 1, name = ''": [
        "update every row of public.old"
    ],
    "CREATE TEMP VIEW v AS TABLE old; DELETE FROM v": None,
    "DO $$ BEGIN ALTER TABLE old ALTER price TYPE numeric(9, 2) USING price / 100,"
    " ALTER price SET NOT NULL; END $$": [RETYPED + "price"],
    "DO $$ BEGIN TRUNCATE old; INSERT INTO old VALUES (2); ALTER TABLE old ADD n serial; END $$": [
        "truncate public.old"
    ],
    "DO $$ BEGIN TRUNCATE housing; ALTER TABLE housing ADD n serial; END $$": [
        "truncate public.housing"
    ],
    "DELETE FROM old WHERE id > 0; TRUNCATE old": ["truncate public.old"],
    "ALTER TABLE old ADD n serial; TRUNCATE old": ["truncate public.old"],
    "DO $$ BEGIN ALTER TABLE secured DISABLE ROW LEVEL SECURITY; END $$": None,
    "ALTER TABLE secured NO FORCE ROW LEVEL SECURITY": [
        "stop forcing row security on public.secured"
    ],
    "DROP POLICY only_one ON secured": ["drop the restrictive policy only_one on public.secured"],
    "DROP MATERIALIZED VIEW totals": ["drop materialized view public.totals"],
    "INSERT INTO bare VALUES (2); TABLE discarding": [
        "drop a relation in a way that pgguard could not follow"
    ],
    "LOCK old; TABLE innocent; INSERT INTO bare VALUES (1)": ["truncate public.old"],
    "DO $$ BEGIN DROP TABLE old; END $$; CLOSE ALL": ["drop table public.old"],
    "ALTER TABLE old DROP name; CLOSE ALL; INSERT INTO bare VALUES (1)": [
        "drop column public.old.name"
    ],
}
HARMLESS = [
    "CREATE TABLE new (id int, b int); INSERT INTO new VALUES (1); UPDATE new SET b = 1",
    "CREATE TABLE new (id int, b int); ALTER TABLE new DROP b; TRUNCATE new; DROP TABLE new",
    "CREATE SCHEMA new; CREATE TABLE new.t (); DROP SCHEMA new CASCADE",
    "DELETE FROM scratch; TRUNCATE scratch; DROP TABLE scratch",
    "DROP TABLE IF EXISTS absent",
    "ALTER TABLE old ADD n int; UPDATE old SET n = 1; ALTER TABLE old ALTER n SET NOT NULL",
    "ALTER TABLE old ADD n int; ALTER TABLE old ALTER n TYPE bigint; ALTER TABLE old DROP n",
    "ALTER TABLE old ADD u uuid DEFAULT gen_random_uuid(), ALTER name SET NOT NULL",
    "DO $$ BEGIN ALTER TABLE old ADD n serial; ALTER TABLE bare ADD n serial; END $$",
    "ALTER TABLE old ALTER name TYPE varchar(50)",
    "ALTER TABLE old ADD n serial; ALTER TABLE old ALTER name TYPE varchar(50)",
    "ALTER TABLE old RENAME name TO label; CREATE INDEX i ON old (id); CLUSTER old USING i",
    "DROP VIEW innocent; ALTER TABLE parts DETACH PARTITION part",
    "SAVEPOINT s; ALTER TABLE old DROP name; DELETE FROM old; DROP TABLE old; ROLLBACK TO s",
    "CREATE RULE r AS ON INSERT TO bare DO ALSO DELETE FROM old",
    "INSERT INTO bare VALUES (1); CLOSE ALL",
    "SELECT 1; LOCK old; ALTER TABLE old ADD n int",
    "SELECT 1; LOCK old",
    "ALTER TABLE housing ALTER name TYPE varchar(100), ADD id serial",
    "DO $$ BEGIN ALTER TABLE housing ALTER name TYPE varchar(100), ADD id serial; END $$",
    "SAVEPOINT s; TRUNCATE old; ROLLBACK TO s; ALTER TABLE old ADD n serial",
    "DO $$ BEGIN ALTER TABLE old ALTER name TYPE varchar(100), ADD n serial; END $$",
    "DO $$ BEGIN PERFORM 1; ALTER TABLE old ADD n serial; END $$",
    "DELETE FROM bare; INSERT INTO bare VALUES (1)",
    "UPDATE bare SET id = 1",
    "TRUNCATE ONLY bare; INSERT INTO bare VALUES (1)",
    "REFRESH MATERIALIZED VIEW totals",
    "ALTER TABLE secured DISABLE ROW LEVEL SECURITY; ALTER TABLE secured ENABLE ROW LEVEL SECURITY",
    "DISCARD TEMP",
]


@pytest.fixture(autouse=True)
def schema(db):
    db.connect().execute(SCHEMA)


def is_intact(db):
    return db.column("SELECT old::text FROM old") == ["(1,one,fine,1.25)"]


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_each_kind_of_loss_is_named_in_its_request(db, desk, guard, level):
    client = dial(guard(destructive="approve"))
    found = {}
    for sql, losses in DESTRUCTIVE.items():
        reply = client.sql(f"BEGIN ISOLATION LEVEL {level}; {sql}; COMMIT")
        assert reply.rule == "approval_required", (sql, reply)
        found[sql] = losses and desk.find(request_in(reply.error.message)).destroyed
    assert found == DESTRUCTIVE
    assert is_intact(db)


def test_each_kind_of_loss_can_be_refused_with_no_ledger(db, guard, connect):
    client = connect(guard(destructive="refuse"))
    for sql in DESTRUCTIVE:
        statements = re.findall(r"(?:\$\$.*?\$\$|[^;])+", sql)
        assert transact(client, *statements).rule == "destructive", sql
    assert is_intact(db)


@pytest.mark.parametrize("sql", ["DROP TABLE old", "TRUNCATE old", "DELETE FROM old"])
def test_what_is_surely_refused_does_not_wait_for_its_lock(db, guard, sql):
    db.connect(autocommit=False).execute("LOCK old IN EXCLUSIVE MODE")
    refused(dial(guard(destructive="refuse")).sql(f"BEGIN; {sql}"), "destructive")


@pytest.mark.parametrize("sql", HARMLESS)
def test_additions_and_a_transactions_own_objects_are_free(guard, sql):
    client = dial(guard(destructive="refuse"))
    transact(client, "CREATE TEMP TABLE scratch (id int)").ok()
    transact(client, sql).ok()


def test_a_drop_is_seen_past_a_stale_snapshot(db, guard):
    client = dial(guard(destructive="refuse"))
    for number, loss in enumerate(["DROP TABLE old", "ALTER TABLE old DROP name"]):
        client.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").ok()
        db.execute(f"ALTER TABLE old ADD c{number} int, ALTER name SET STATISTICS {number}")
        refused(client.sql(f"DO $$ BEGIN {loss}; END $$; COMMIT"), "destructive")


@pytest.mark.parametrize(
    "unit",
    [
        ["DO $$ BEGIN EXECUTE 'CLOSE ALL'; DROP TABLE old; END $$"],
        ["""DO $$ BEGIN EXECUTE 'MOVE ALL IN "pgguard.catalog"'; DROP TABLE old; END $$"""],
    ],
)
def test_a_loss_out_of_the_cursors_sight_is_refused(db, guard, unit):
    refused(transact(dial(guard(destructive="approve")), *unit), "check_failed")
    assert is_intact(db)


def test_a_loss_by_a_view_alone_cannot_be_shown_and_so_is_not_approved(db, desk, guard):
    error = refused(
        transact(dial(guard(destructive="approve")), "TABLE innocent"), "approval_required"
    )
    assert "No request could be stored" in error.message
    assert is_intact(db)


def test_a_truncation_that_waited_for_a_row_to_arrive_is_a_loss(db, guard):
    writer = db.connect(autocommit=False)
    writer.execute("TABLE bare")
    client = dial(guard(destructive="refuse"))
    client.send(client.request("BEGIN; TRUNCATE bare; COMMIT"))
    wait_until(db.blocked)
    writer.execute("INSERT INTO bare VALUES (1)")
    writer.commit()
    refused(client.read(), "destructive")
    assert db.column("TABLE bare") == [1]


def test_a_runner_that_only_holds_its_lock_does_not_stall_a_concurrent_index(guard):
    proxy = guard(destructive="approve", lock_timeout="10s")
    holder = dial(proxy)
    holder.each("BEGIN", "SELECT pg_advisory_xact_lock(7)")
    dial(proxy).sql("CREATE INDEX CONCURRENTLY ON old (name)").ok()
    holder.sql("COMMIT").ok()


def test_an_approved_drop_runs_and_destroys_no_more_than_was_shown(db, desk, guard):
    client = dial(guard(destructive="approve", autocommit_writes="single"))
    drop = "DROP SCHEMA spare CASCADE"
    desk.approve(request_in(client.sql(drop).error.message))
    db.execute("CREATE TABLE spare.precious ()")
    second = request_in(client.sql(drop).error.message)
    assert desk.find(second).destroyed == ["drop schema spare", "drop table spare.precious"]
    desk.approve(second)
    client.sql(drop).ok()
    assert db.value("SELECT to_regnamespace('spare')") is None


def test_what_cannot_run_in_a_transaction_is_refused_and_not_approved(guard):
    refused(dial(guard(destructive="approve")).sql("DROP DATABASE absent"), "destructive")
