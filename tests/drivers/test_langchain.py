"""LangChain's SQL tool, which commits after each call."""

import json

from drivers.bridged_clients import HERE, installed

from support import run
from support.recipes import recipe


def call_tool(proxy, *calls):
    url = proxy.dsn.replace("postgresql:", "postgresql+psycopg2:", 1)
    # An empty environment keeps a developer's own LangSmith tracing off.
    python = installed("langchain/bin/python")
    done = run(python, "-I", HERE / "langchain_tool.py", url, *calls, env={})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_work_that_the_agent_left_open_is_not_committed_by_the_tool(db, guard):
    db.execute("INSERT INTO t VALUES (1), (2)")
    left_open, undone, whole, read = call_tool(
        guard(),
        "BEGIN; DELETE FROM t WHERE id < 9;",
        "ROLLBACK",
        "BEGIN; INSERT INTO t VALUES (3); COMMIT;",
        "SELECT id FROM t ORDER BY id",
    )
    assert db.ids() == [1, 2, 3]
    assert "pgguard[phantom_transaction]" in left_open
    assert (undone, whole, read) == ("", "", "[(1,), (2,), (3,)]")


def test_the_toolkit_works_under_its_recipe(db, guard):
    db.install_ledger()
    proxy = guard(recipe("LangChain's SQL toolkit"))
    url = proxy.dsn.replace("postgresql:", "postgresql+psycopg2:", 1)
    calls = ["INSERT INTO t VALUES (1), (2)", "DELETE FROM t", "SELECT id FROM t ORDER BY id"]
    python = installed("langchain/bin/python")
    done = run(python, "-I", HERE / "langchain_toolkit.py", url, "orders", *calls, env={})
    assert done.returncode == 0, done.stderr
    tables, schema, inserted, unbounded, read = json.loads(done.stdout)
    assert tables == "accounts, credits, orders, t, transfers"
    assert "CREATE TABLE orders" in schema
    assert "north" in schema
    assert "pgguard[approval_required]" in unbounded
    assert (inserted, read, db.ids()) == ("", "[(1,), (2,)]", [1, 2])
