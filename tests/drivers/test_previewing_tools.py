"""Through unmodified tools, a preview shows a cascade's counts and keeps nothing."""

import pytest
from drivers.test_langchain import call_tool
from drivers.test_mcp_servers import postgres_mcp, serve

from support import psql
from support.journal import watch

DELETE = "DELETE FROM customers WHERE id = 1"
PREVIEW = f"{DELETE}; SHOW pgguard.preview"
COUNTS = "pgguard[preview]: This would delete 1 row in public.customers and 1,250 in public.sales."
COUNT = "SELECT count(*) FROM sales"


@pytest.fixture
def proxy(db, guard):
    db.execute("""
        CREATE TABLE customers (id int PRIMARY KEY);
        CREATE TABLE sales (who int REFERENCES customers ON DELETE CASCADE);
        INSERT INTO customers VALUES (1); INSERT INTO sales SELECT 1 FROM generate_series(1, 1250)
    """)
    watch(db)
    return guard(journal=True)


def test_psql_cannot_commit_behind_a_preview(db, proxy):
    script = f"\\set ON_ERROR_ROLLBACK on\nBEGIN; {PREVIEW}; COMMIT;"
    assert COUNTS in psql(proxy.dsn, input=script).stderr
    assert db.column(COUNT) == [1250]


def test_through_langchain(db, proxy):
    first, begun, _, count, _, late = call_tool(
        proxy, PREVIEW, f"BEGIN; {PREVIEW};", "ROLLBACK", COUNT, DELETE, "SHOW pgguard.preview"
    )
    assert COUNTS in first
    assert COUNTS in begun
    assert count == "[(1250,)]"
    assert "Still committed from earlier: DELETE customers (1 row" in late


async def converse(db, call):
    for sql in (PREVIEW, f"BEGIN; {PREVIEW};"):
        assert COUNTS in await call(sql)
        assert db.column(COUNT) == [1250]
    await call(f"BEGIN; {DELETE}; COMMIT")
    assert db.column(COUNT) == [0]


async def test_through_postgres_mcp(db, proxy, tmp_path):
    async with postgres_mcp(tmp_path, proxy) as call:
        await converse(db, call)


async def test_through_dbhub(db, proxy, tmp_path):
    options = ["--transport=stdio", f"--dsn={proxy.dsn}"]
    async with serve(tmp_path, "node/node_modules/.bin/dbhub", "execute_sql", *options) as call:
        await converse(db, call)
