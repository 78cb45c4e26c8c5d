"""What the tools answer, called with no transport."""

import json

import pytest

from pgguard.client.client import Client
from pgguard.mcp.results import MAX_BYTES, MAX_ROWS
from pgguard.mcp.tools import Tools

ONE = "INSERT INTO t VALUES (1)"
SHOP = """
    CREATE SCHEMA "Shop"; CREATE SCHEMA vault;
    CREATE TYPE state AS ENUM ('new', 'paid');
    CREATE TABLE "Shop".customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        email text, salary int);
    CREATE UNIQUE INDEX ON "Shop".customers (lower(email));
    CREATE TABLE "Shop".sales (customer int REFERENCES "Shop".customers ON DELETE CASCADE,
        state state DEFAULT 'new') PARTITION BY LIST (state);
    CREATE TABLE "Shop".all_sales PARTITION OF "Shop".sales DEFAULT;
    CREATE TABLE "Shop".tokens (); CREATE TABLE "Shop".ungranted (); CREATE TABLE vault.keys ();
    COMMENT ON TABLE "Shop".customers IS 'Those who have paid';
    COMMENT ON COLUMN "Shop".customers.email IS 'Not checked';
    GRANT USAGE ON SCHEMA "Shop" TO agent;
    GRANT SELECT (id, email) ON "Shop".customers TO agent;
    GRANT ALL ON "Shop".sales, "Shop".all_sales, "Shop".tokens, vault.keys TO agent
"""


@pytest.fixture
def tools(db, guard):
    db.install_ledger()

    def connect(**keys):
        return caller(Tools(Client(guard(**keys).dsn)))

    return connect


def caller(tools):
    def call(tool, **given):
        result = tools.call(tool, given)
        assert len(result.text.encode()) < 2 * MAX_BYTES
        return {**json.loads(result.text), "is_error": result.is_error}

    return call


def error_of(result):
    assert result["is_error"], result
    return result["error"]["message"]


def test_no_statement_can_end_the_jobs_transaction(db, tools):
    call = tools()
    for control in [
        *("COMMIT", "end", "BEGIN", "START TRANSACTION", "ABORT", "COMMIT AND CHAIN"),
        *("SAVEPOINT s", "PREPARE TRANSACTION 'x'", "SELECT 1; /* x */ COMMIT; BEGIN"),
    ]:
        for tool, key in ("commit", {"key": "k"}), ("preview", {}):
            result = call(tool, statements=[ONE, control], **key)
            assert "Statement 2: leave out" in error_of(result)
    assert call("commit", statements=[ONE, "DO 'BEGIN COMMIT; END'"], key="k")["is_error"]
    assert db.ids() == []


@pytest.mark.parametrize(
    ("tool", "given", "words"),
    [
        ("approve", {}, "The tools are schema, query"),
        ("commit", {"statements": [ONE]}, "missing required field `key`"),
        ("commit", {"statements": ONE, "key": "k"}, "Expected `array`"),
        ("commit", {"statements": [], "key": "k"}, "length >= 1"),
        ("commit", {"statements": [ONE], "key": "a\nb"}, "control character"),
        ("commit", {"statements": [ONE], "key": "k", "dry_run": True}, "unknown field `dry_run`"),
        ("commit", {"statements": [f"/* pgguard key='j' */ {ONE}"], "key": "k"}, "as arguments"),
        ("commit", {"statements": [ONE + " " * 2**20], "key": "k"}, "over 1,048,576 bytes"),
        ("preview", {"statements": ["DELETE FORM t"]}, "at character 8"),
        ("preview", {"statements": ["-- nothing"]}, "is empty"),
        ("preview", {"statements": ["VACUUM t"]}, "cannot run in a transaction"),
        ("preview", {"statements": ["COPY t FROM STDIN"]}, "Use INSERT"),
        ("preview", {"statements": ["SET NAMES 'SJIS'"]}, "must stay UTF8"),
        ("preview", {"statements": [{"sql": "SELECT $1; SELECT 2", "params": [1]}]}, "only one"),
        ("query", {"sql": "SELECT $1", "params": ["a\0"]}, "zero byte"),
        ("query", {"sql": "SELECT '\ud800'"}, "Bad arguments"),
        ("query", {"sql": "SELECT 1" + "+1" * 5000}, "deep"),
        ("query", {"sql": "SELECT 1; SELECT 2"}, "one statement"),
        ("query", {"sql": "WITH d AS (DELETE FROM t RETURNING 1) TABLE d"}, "only reads"),
        ("query", {"sql": "EXPLAIN ANALYZE CREATE TABLE x AS SELECT 1"}, "only reads"),
        ("status", {}, "either key or request"),
        ("status", {"key": "k", "wait_seconds": 600}, "<= 50"),
    ],
)
def test_a_bad_call_says_what_to_change_and_sends_nothing(tmp_path, tool, given, words):
    call = caller(Tools(Client(f"host={tmp_path}")))
    assert words in error_of(call(tool, **given))


def test_a_key_covers_every_statement_and_value(db, tools):
    call = tools(require_key=True)

    def job(n):
        return [ONE, {"sql": "INSERT INTO t VALUES ($1) RETURNING id", "params": [n]}]

    assert call("preview", statements=job(2))["effect"]["refused"] is None
    done = call("commit", statements=job(2), key="k")
    assert done["results"] == [{"statement": 2, "columns": ["id"], "rows": [[2]], "cut": False}]
    assert call("commit", statements=job(3), key="k")["error"]["rule"] == "key_reused"
    assert db.ids() == [1, 2]


def test_values_go_and_come_back_exactly(tools):
    sql = "SELECT $1::text, $2::int8, $3::bool, ($4::text[])[1], $4[2], $5::jsonb, $6::numeric -- x"
    params = ["'; é", 2**60, True, ['a"\\,', None], {"a": [1]}, "0.10"]
    call = tools()
    [row] = call("query", sql=sql, params=params)["rows"]
    assert row == ["'; é", str(2**60), True, 'a"\\,', None, '{"a": [1]}', "0.10"]
    assert call("query", sql="SELECT nope;")["error"]["position"] == 8
    assert call("query", sql="EXPLAIN TABLE t")["columns"] == ["QUERY PLAN"]
    assert call("query", sql="SHOW transaction_read_only")["rows"] == [["on"]]


def test_a_large_result_is_cut_and_spends_no_retries(tools):
    call = tools(allow=["read"], max_rows_returned=1000, retry_attempts=1)
    for _ in range(3):
        result = call("query", sql="SELECT generate_series(1, 1000000000)")
        assert (len(result["rows"]), result["cut"]) == (MAX_ROWS, True)
    assert not call("query", sql=f"SELECT generate_series(1, {MAX_ROWS})")["cut"]
    wide = call("query", sql="SELECT repeat('x', 10000) FROM generate_series(1, 9)")
    assert (len(wide["rows"]), wide["cut"]) == (3, True)
    assert "left(body" in error_of(call("query", sql="SELECT repeat('x', 100000)"))


def test_no_tool_works_past_the_proxy(db):
    call = caller(Tools(Client(db.dsn)))
    assert "unguarded" in error_of(call("commit", statements=[ONE], key="k"))
    assert "unguarded" in error_of(call("query", sql="SELECT 1"))
    assert db.ids() == []


def test_schema_shows_what_the_role_and_profile_can_use(db, tools):
    db.execute(SHOP)
    call = tools(tables=["Shop.*", "vault.*"], deny_tables=["*.tokens"], approve_above_rows=9)
    result = call("schema")
    customers, sales = result["tables"]
    assert customers == {
        "name": '"Shop".customers',
        "comment": "Those who have paid",
        "privileges": "select",
        "columns": ["id integer NOT NULL IDENTITY", "email text -- Not checked"],
        "constraints": ["PRIMARY KEY (id)"],
        "unique_indexes": ["(lower(email))"],
        "referenced_by": ['"Shop".sales ON DELETE CASCADE'],
    }
    assert sales["columns"][1] == "state state ('new', 'paid') DEFAULT 'new'::state"
    assert result["limits"]["approve_above_rows"] == 9
    for pattern, matches in ('"Shop".sales', 1), ("SAL*", 1), ("sale_", 0), ("'%", 0):
        assert call("schema", pattern=pattern)["matches"] == matches


def test_schema_stays_bounded_on_7000_tables(db, tools):
    for start in range(0, 7000, 1000):
        creates = [f"CREATE TABLE tenant_{n:04}_invoices ()" for n in range(start, start + 1000)]
        db.execute(";".join(creates))
    columns = ", ".join(f"column_{n:050} int" for n in range(1500))
    db.execute(f"CREATE TABLE wide ({columns})")
    call = tools(allow=["read"], max_rows_returned=10)
    result = call("schema", pattern="tenant*")
    assert (result["matches"], result["cut"], result["names"][-1]) == (7000, True, "...")
    assert result["tables_by_schema"] == {"public": 7000}
    assert len(call("schema", pattern="tenant_699*")["tables"]) == 10
    assert "and more" in call("schema", pattern="wide")["tables"][0]["columns"][-1]
