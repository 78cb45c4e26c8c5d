"""LangGraph, PGVector, pandas and dbt."""

import shutil
from pathlib import Path

import psycopg
import pytest

from support.recipes import recipe

CONVERSED = {
    "turns": ["ask", "answer", "piped", "answer", "again", "answer"],
    "threads": ["kept"],
    "got": [{"text": "tea"}] * 2,
    "found": ["likes"],
    "namespaces": [["user", "1"]],
    "lone_write": "write_outside_transaction",
}
CREDITS = "SELECT credit FROM customers ORDER BY id"


def test_langgraph_saves_and_stores_while_a_lone_write_is_refused(db, guard, python, vectors):
    python("graph.py", guard(recipe("Migrations")).dsn, "setup", "vectors")
    proxy = guard(recipe("LangGraph"))
    assert python("graph.py", proxy.dsn, "converse", "vectors") == CONVERSED
    assert db.column("SELECT DISTINCT thread_id FROM checkpoints") == ["kept"]
    assert db.column("SELECT key FROM store_vectors") == ["likes"]
    assert db.column(CREDITS) == [10, 20]
    assert proxy.metric("pgguard_refusals_total") == 1


def test_langgraph_may_set_itself_up_at_every_start(db, guard, python):
    proxy = guard(recipe("LangGraph", allow=["read", "write", "ddl", "maintenance"]))
    python("graph.py", proxy.dsn, "setup")
    assert python("graph.py", proxy.dsn, "setup", "converse") == CONVERSED
    assert db.column(CREDITS) == [10, 20]


def test_pgvector_adds_searches_and_deletes(db, guard, python, vectors):
    python("vectors.py", guard(recipe("Migrations")).dsn, "setup")
    proxy = guard(recipe("PGVector"))
    assert python("vectors.py", proxy.dsn, "use") == ["tea", "coffee"]
    assert db.column("SELECT id FROM langchain_pg_embedding ORDER BY 1") == ["coffee", "tea"]
    with pytest.raises(psycopg.Error, match="write_outside_transaction"):
        proxy.connect().execute("DELETE FROM customers WHERE id = 1")


def test_pandas_replaces_its_own_tables_and_no_others(db, guard, python):
    writes = ["report_a:fail", "report_a:replace", "report_a:append", "customers:replace"]
    *own, other = python("frames.py", guard(recipe("pandas")).dsn, *writes)
    assert own == [[11, 21], [12, 22], [12, 22, 13, 23]]
    assert "forbids writing to the table customers" in other
    assert db.column(CREDITS) == [10, 20]


def test_pandas_appends_as_a_writer_and_is_told_why_it_cannot_create(db, guard, python):
    proxy = guard(recipe("pandas", allow=["read", "write"], write_tables=["*.customers"]))
    appended, created = python("frames.py", proxy.dsn, "customers:append", "report_a:fail")
    assert appended == db.column(CREDITS) == [10, 20, 11, 21]
    assert 'CREATE TABLE: allow lacks "ddl"' in created


def test_dbt_builds_and_builds_again(db, guard, tool, tmp_path):
    shutil.copytree(Path(__file__).parent / "dbt_project", tmp_path, dirs_exist_ok=True)
    proxy = guard(recipe("dbt"))
    env = {"PORT": str(proxy.port), "PASSWORD": db.password, "DATABASE": db.name}
    tool("stacks-dbt/bin/dbt", "build", **env)
    db.execute("UPDATE customers SET credit = 30 WHERE id = 1")
    tool("stacks-dbt/bin/dbt", "build", **env)
    assert db.rows("SELECT * FROM analytics.tiered ORDER BY id") == [(1, 15), (2, 15)]
    assert db.column("SELECT credit FROM analytics.latest ORDER BY id") == [30, 20]
    assert db.value("SELECT count(*) FROM analytics.history") == 3
    assert proxy.metric("pgguard_refusals_total") == 0
