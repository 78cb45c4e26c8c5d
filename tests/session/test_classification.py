"""What counts as a read, a write and one statement, as seen through the proxy."""

from session.common import insert, refused

from support.wire import Q, dial

READS = [
    "SELECT 1;",
    """/* drop */ SELECT 'delete; me' AS "update" """,
    "WITH a AS (SELECT 1) TABLE a",
    r"SELECT E'a\';b'",
    "EXPLAIN ANALYZE SELECT * FROM t",
    "EXPLAIN DELETE FROM t",
    "SELECT total()",
    "SHOW work_mem",
    "VALUES (1)",
]
WRITES = [
    "WITH d AS (DELETE FROM t RETURNING 1) SELECT 1",
    "SELECT 1 INTO u",
    "EXPLAIN ANALYZE DELETE FROM t",
    "EXPLAIN ANALYZE CREATE TABLE u AS SELECT 1",
    "COPY (DELETE FROM t RETURNING id) TO STDOUT",
    "TRUNCATE t",
    "DO $$ BEGIN DELETE FROM t; END $$",
    "CALL transfer(1)",
    "NOTIFY news",
    "GRANT SELECT ON t TO PUBLIC",
]


def assert_nothing_changed(db):
    assert db.ids() == [1]
    assert db.value("SELECT to_regclass('u')") is None


def test_reads_run_outside_a_transaction_and_in_a_read_only_profile(guard, connect, routines):
    for proxy in guard(), guard(allow=["read"]):
        client = connect(proxy)
        for sql in READS:
            reply = client.sql(sql).ok()
            assert (len(reply.tags), reply.statuses) == (1, "I"), sql
            assert reply.rows, sql


def test_writes_are_known_at_any_depth(db, guard, connect, routines):
    db.execute(insert(1))
    client = connect(guard())
    for sql in WRITES:
        refused(client.sql(sql), "write_outside_transaction", "I")
    assert_nothing_changed(db)


def test_semicolons_in_a_body_neither_split_it_nor_open_a_transaction(db, guard, connect):
    client = connect(guard(autocommit_writes="single"))
    block = client.sql(f"DO $$ BEGIN {insert(1)}; {insert(2)}; END $$")
    function = client.sql(
        f"CREATE FUNCTION f() RETURNS int LANGUAGE sql BEGIN ATOMIC {insert(3)}; SELECT 7; END"
    )
    assert (block.tags, block.statuses) == (["DO"], "I")
    assert (function.tags, function.statuses) == (["CREATE FUNCTION"], "I")
    assert db.value("SELECT f()") == 7
    assert db.ids() == [1, 2, 3]


def test_a_read_only_profile_has_no_way_round(db, guard, connect, routines):
    db.execute(insert(1))
    proxy = guard(allow=["read"])
    for request in [
        *([sql] for sql in WRITES),
        ["COMMIT", insert(2)],
        ["SET TRANSACTION READ WRITE", insert(2)],
        ["SET TRANSACTION READ WRITE", "SELECT debit(1, 100)"],
        ["BEGIN READ WRITE", "SELECT debit(1, 100)", "COMMIT"],
        ["BEGIN", "RESET transaction_read_only", "SELECT debit(1, 100)", "COMMIT"],
        ["BEGIN", "COMMIT AND CHAIN", "SELECT debit(1, 100)", "COMMIT"],
        ["SELECT 1", "COMMIT", "SELECT debit(1, 100)"],
        ["SELECT set_config('transaction_read_only', NULL, true), debit(1, 100)"],
        ["SET default_transaction_read_only = off", "COMMIT", "SELECT debit(1, 100)"],
        ["SELECT debit(1, 100)"],
        ["SELECT nextval('credits_id_seq')"],
        ["SELECT pg_notify('news', '')"],
        ["SELECT lo_create(0)"],
    ]:
        with connect(proxy) as client:
            reply = client.sql(*request)
        assert reply.rule == "not_allowed", (request, reply)
    assert_nothing_changed(db)
    assert db.balances() == [500, 0]
    assert db.value("SELECT is_called FROM credits_id_seq") is False
    assert db.value("SELECT count(*) FROM pg_largeobject_metadata") == 0


def test_a_read_only_profile_outranks_the_dsn_and_a_reset(db, guard, routines):
    client = dial(guard(allow=["read"]), options="-c default_transaction_read_only=off")
    for reset in "SELECT 1", "RESET ALL", "DISCARD ALL":
        client.sql(reset).ok()
        refused(client.run(Q("SELECT debit(1, 100)")), "not_allowed", "I")
    assert db.balances() == [500, 0]
