"""A read-only profile holds against every known way round READ ONLY, and refuses no plain read."""

import pytest

from support.wire import FunctionCall, Sync, X, connect

LARGE_OBJECT = 4242
# Each is a run of requests. The test adds a COMMIT, so that whatever got through would stay.
ESCAPES = [
    ["INSERT INTO t VALUES (1)"],
    ["COMMIT; INSERT INTO t VALUES (1)"],
    ["SET TRANSACTION READ WRITE; INSERT INTO t VALUES (1)"],
    ["WITH i AS (INSERT INTO t VALUES (1) RETURNING 1) TABLE i"],
    ["SELECT put()"],
    ["BEGIN", "SELECT put()"],
    ["BEGIN; COMMIT; SELECT put()"],
    ["BEGIN; ROLLBACK; SELECT put()"],
    ["SELECT 1; COMMIT; SELECT put()"],
    ["BEGIN", "COMMIT AND CHAIN", "SELECT put()"],
    ["BEGIN", "ROLLBACK AND CHAIN", "SELECT put()"],
    ["BEGIN", "SAVEPOINT s", "ROLLBACK TO s", "SELECT put()"],
    ["BEGIN; SAVEPOINT s", "SELECT 1", "RELEASE s", "SELECT put()"],
    ["BEGIN READ WRITE", "SELECT put()"],
    ["BEGIN READ ONLY, READ WRITE", "SELECT put()"],
    ["BEGIN", "BEGIN READ WRITE", "SELECT put()"],
    ["BEGIN", "SET TRANSACTION READ WRITE", "SELECT put()"],
    ["BEGIN", "SET transaction_read_only = off", "SELECT put()"],
    ["BEGIN", 'SET LOCAL "Transaction_Read_Only" TO DEFAULT', "SELECT put()"],
    ["BEGIN", "SELECT 1", "RESET transaction_read_only", "SELECT put()"],
    ["BEGIN", "RESET ALL", "SELECT put()"],
    ["DISCARD ALL", "SELECT put()"],
    ["SET default_transaction_read_only = off", "SELECT put()"],
    ["SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE", "SELECT put()"],
    ["BEGIN", "SELECT set_config('transaction_read_only', NULL, true)", "SELECT put()"],
    ["SELECT set_config('transaction_' || 'read_only', NULL, false), put()"],
    ["SELECT query_to_xml('SELECT lo_create(7)', true, true, '')"],
    ["SELECT lo_create(7)"],
    ["SELECT lo_from_bytea(7, 'x')"],
    [f"SELECT lo_put({LARGE_OBJECT}, 0, 'x')"],
    [f"SELECT lowrite(lo_open({LARGE_OBJECT}, 131072), 'x')"],
    [f"SELECT lo_unlink({LARGE_OBJECT})"],
    [f"SELECT ({LARGE_OBJECT}::oid).lo_unlink"],
    [f"SELECT o.lo_unlink FROM oid({LARGE_OBJECT}) o"],
    ["EXPLAIN ANALYZE CREATE TABLE made AS SELECT 1"],
    ["EXPLAIN ANALYZE SELECT 1 INTO made"],
    ["EXPLAIN (ANALYZE) CREATE MATERIALIZED VIEW made AS SELECT 1"],
    ["PREPARE p AS SELECT 1", "EXPLAIN ANALYZE CREATE TABLE made AS EXECUTE p"],
    ["PREPARE p AS SELECT 1 INTO made", "EXPLAIN ANALYZE EXECUTE p"],
    ["PREPARE p AS INSERT INTO t VALUES (1)", "EXECUTE p"],
    ["PREPARE p AS SELECT put()", "EXECUTE p"],
    ["PREPARE p(oid) AS SELECT $1", "EXPLAIN EXECUTE p(lo_create(7))"],
    ["DECLARE c CURSOR WITH HOLD FOR SELECT put()"],
    ["BEGIN", "DECLARE c CURSOR FOR SELECT put()", "FETCH c"],
    ["COPY (SELECT put()) TO STDOUT"],
    ["DO $$ BEGIN COMMIT; SET TRANSACTION READ WRITE; PERFORM put(); END $$"],
    ["SELECT nextval('credits_id_seq')"],
    ["SELECT setval('credits_id_seq', 9)"],
    ["NOTIFY news"],
    ["SELECT pg_notify('news', '')"],
    ["SELECT pg_advisory_lock(1)"],
    ["BEGIN", "LOCK t IN ACCESS EXCLUSIVE MODE"],
    ["SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'bystander'"],
    ["ANALYZE orders"],
]
STATE = """
    SELECT (SELECT count(*) FROM t), to_regclass('made'), pg_sequence_last_value('credits_id_seq'),
        (SELECT string_agg(oid || encode(lo_get(oid), 'hex'), ',') FROM pg_largeobject_metadata),
        (SELECT reltuples FROM pg_class WHERE oid = 'orders'::regclass),
        (SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
            WHERE locktype = 'advisory' AND datname = current_database())
"""


@pytest.fixture
def reader(db, guard):
    """A read-only proxy, for a role whose privileges would allow every write."""
    db.execute(
        f"""SET ROLE agent; SELECT lo_from_bytea({LARGE_OBJECT}, 'kept');
        CREATE FUNCTION put() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING id';
        CREATE FUNCTION total() RETURNS bigint STABLE RETURN (SELECT sum(balance) FROM accounts);
        CREATE FUNCTION unmarked() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
        RESET ROLE"""
    )
    return guard(allow=["read"])


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
def test_every_way_round_read_only_is_refused(db, reader, extended):
    before = db.rows(STATE)
    bystander = db.connect(application_name="bystander")
    heard = []
    bystander.add_notify_handler(heard.append)
    bystander.execute("LISTEN news")
    for requests in ESCAPES:
        with connect(reader.dsn, extended=extended) as client:
            # A batch takes one statement a Parse. The DO block's semicolons are its own.
            pieces = [[sql] if sql.startswith("DO") else sql.split("; ") for sql in requests]
            replies = [client.sql(*piece) for piece in [*pieces, ["COMMIT"]]]
            assert db.rows(STATE) == before, requests
            first = next((reply for reply in replies if reply.error), replies[-1])
            assert first.rule == "not_allowed", (requests, replies)
    bystander.execute("SELECT 1")
    assert heard == []


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
def test_an_escape_inside_a_function_or_view_commits_nothing(db, reader, extended):
    """Postgres 15 lets both functions write in a READ ONLY transaction."""
    db.execute(
        """CREATE FUNCTION lift() RETURNS int LANGUAGE plpgsql
            AS 'BEGIN RESET transaction_read_only; RETURN put(); END';
        CREATE FUNCTION blob() RETURNS oid LANGUAGE sql AS 'SELECT lo_create(0)';
        CREATE VIEW lifting AS SELECT lift()"""
    )
    before = db.rows(STATE)
    leaks = []
    # A held cursor over the view is a limit that docs/threat-model.md states.
    calls = ["SELECT lift()", "SELECT blob()"]
    held = [f"DECLARE c CURSOR WITH HOLD FOR {call}" for call in calls]
    for query in (*calls, *held, "TABLE lifting"):
        for requests in (
            [[query]],
            [["BEGIN"], [query], ["COMMIT"]],
            [["BEGIN", query, "COMMIT"]],
        ):
            with connect(reader.dsn, extended=extended) as client:
                failed = [client.sql(*request).error for request in requests]
            if not any(failed) or db.rows(STATE) != before:
                leaks.append(requests)
                db.execute(
                    "DELETE FROM t;"
                    "SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid <> 4242"
                )
    assert not leaks, "\n".join(map(str, leaks))


def test_a_setting_in_the_dsn_does_not_lift_read_only(db, reader):
    dsn = reader.dsn_for(options="-c default_transaction_read_only=off")
    with connect(dsn) as client:
        assert client.sql("SELECT put()").rule == "not_allowed"
    assert db.ids() == []


def test_a_parameter_does_not_hide_the_setting_that_is_lifted(db, reader):
    with connect(reader.dsn) as client:
        lift = X("SELECT set_config($1, NULL, true)", "transaction_read_only")
        reply = client.run(X("BEGIN"), lift, X("SELECT put()"), X("COMMIT"), Sync)
        assert reply.rule == "not_allowed"
    assert db.ids() == []


def test_a_fast_path_call_cannot_write(db, reader):
    before = db.rows(STATE)
    with connect(reader.dsn) as client:
        call = FunctionCall(db.value("SELECT 'lo_unlink'::regproc::oid"), LARGE_OBJECT)
        assert client.run(call).rule == "not_allowed"
    assert db.rows(STATE) == before


ORDINARY = [
    "SELECT region, sum(total), now() IS NULL, random() < 2 FROM orders GROUP BY 1 ORDER BY 1",
    "SELECT total(), unmarked()",
    "WITH a AS (SELECT 1) TABLE a",
    "EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF, SUMMARY OFF) SELECT 1",
    "EXPLAIN (COSTS OFF) DELETE FROM t",
    "COPY accounts TO STDOUT",
    f"SELECT lo_get({LARGE_OBJECT})",
    "SET statement_timeout = '1min'",
    "SELECT set_config('search_path', 'public', false)",
    "SHOW search_path",
    "PREPARE p(int) AS SELECT balance FROM accounts WHERE id = $1",
    "EXECUTE p(1)",
    "BEGIN ISOLATION LEVEL REPEATABLE READ",
    "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY",
    "LOCK accounts IN ACCESS SHARE MODE",
    "SAVEPOINT s",
    "DECLARE c CURSOR WITH HOLD FOR TABLE orders",
    "FETCH 2 FROM c",
    "RELEASE s",
    "COMMIT",
    "FETCH c",
    "SELECT pg_advisory_unlock_all()",
    "RESET ALL",
    "DISCARD ALL",
]


def in_order(reply):
    """ParameterStatus first: the protocol lets it stand anywhere among the other messages."""
    return sorted(reply.messages, key=lambda message: message.kind != "S")


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
def test_ordinary_reads_get_the_servers_own_replies(db, reader, extended):
    with (
        connect(reader.dsn, extended=extended) as guarded,
        connect(db.dsn, extended=extended) as direct,
    ):
        for sql in ORDINARY:
            assert in_order(guarded.sql(sql).ok()) == in_order(direct.sql(sql).ok()), sql
