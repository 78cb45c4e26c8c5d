"""Permissions, judged by the real proxy in front of a real server."""

import subprocess
import sys

import asyncpg
import psycopg
import pytest
import sqlalchemy

from support.wire import Bind, Execute, Parse, Sync, connect

SECRET = "salary-of-the-chief"


@pytest.fixture
def hr(db):
    """A table that the role's privileges reach, with the same name as one in public."""
    db.execute(
        f"""CREATE SCHEMA hr AUTHORIZATION agent; SET ROLE agent;
        CREATE TABLE hr.accounts AS SELECT '{SECRET}' AS pay; ANALYZE hr.accounts; RESET ROLE"""
    )


@pytest.mark.usefixtures("hr")
@pytest.mark.parametrize("keys", [{"tables": ["public.*"]}, {"deny_tables": ["hr.*"]}], ids=str)
def test_no_search_path_gets_round_a_table_rule(db, guard, keys):
    db.execute(f"ALTER ROLE agent IN DATABASE {db.name} SET search_path = hr")
    assert db.connect().execute("TABLE accounts").fetchall() == [(SECRET,)]
    with connect(guard(**keys).dsn) as client:
        for sql in (
            "TABLE accounts",
            "SET search_path = hr; TABLE accounts",
            "SELECT set_config('search_path', 'hr', false), * FROM accounts",
            "TABLE hr.accounts",
            "SELECT query_to_xml('TABLE accounts', true, true, '')",
            "BEGIN; ALTER SCHEMA hr RENAME TO open; COMMIT",
            "BEGIN; ALTER TABLE hr.accounts SET SCHEMA public; COMMIT",
        ):
            reply = client.sql(sql)
            assert (reply.rule, reply.sqlstate, reply.rows) == ("not_allowed", "42501", []), sql
        advised = client.sql("TABLE accounts").message.rpartition("schema: ")[2].rstrip(".")
        assert client.sql(f"SELECT sum(balance) FROM {advised}").value == "500"
    assert db.column("TABLE hr.accounts") == [SECRET]


@pytest.mark.usefixtures("hr")
def test_a_forbidden_table_cannot_be_prepared_either(guard):
    with connect(guard(deny_tables=["hr.accounts"]).dsn) as client:
        reply = client.run(Parse("TABLE hr.accounts", "s"), Bind(statement="s"), Execute(), Sync)
        assert (reply.rule, reply.rows) == ("not_allowed", [])
        assert client.sql("PREPARE p AS TABLE hr.accounts").rule == "not_allowed"
        assert client.sql("EXECUTE p").error
        assert client.sql("EXECUTE s").rows == []


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
@pytest.mark.parametrize(
    ("keys", "sql", "rule"),
    [
        ({"allow": ["read", "write"]}, "DROP TABLE orders", "not_allowed"),
        ({"deny_tables": ["*.orders"]}, "DELETE FROM orders WHERE id = 1", "not_allowed"),
        ({"deny_functions": ["pg_sleep"]}, "SELECT pg_sleep(0)", "not_allowed"),
        ({"require_where": True}, "DELETE FROM orders WHERE 1 = 1", "missing_where"),
        ({"max_rows_changed": 100}, "TRUNCATE orders", "too_many_rows"),
        ({"max_rows_changed": 100}, "PREPARE TRANSACTION 'late'", "not_allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_keeps_nothing_of_its_transaction(db, guard, keys, sql, rule, extended):
    with connect(guard(**keys).dsn, extended=extended) as client:
        client.each("BEGIN", "INSERT INTO t VALUES (1)", "SAVEPOINT s")
        assert client.sql(sql).rule == rule
        for after in ("ROLLBACK TO s", "COMMIT", "ROLLBACK"):
            client.sql(after)
        client.each("BEGIN", "INSERT INTO t VALUES (2)", "COMMIT")
    assert db.ids() == [2]
    assert db.value("SELECT count(*) FROM orders") == 3
    assert db.column("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()") == []


def test_each_login_gets_its_own_profile(db, guard):
    reader, stranger = db.create_role("IN ROLE agent"), db.create_role("IN ROLE agent")
    proxy = guard(
        f"""version = 1
        profile = [
            {{name = "reader", users = ["{reader}"], allow = ["read"]}},
            {{name = "writer", users = ["agent"], autocommit_writes = "single"}},
        ]"""
    )
    proxy.connect().execute("INSERT INTO t VALUES (1)")
    reading = proxy.connect(reader, application_name="agent")
    reading.execute("SET ROLE agent")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="not_allowed"):
        reading.execute("INSERT INTO t VALUES (2)")
    with pytest.raises(psycopg.OperationalError, match="profile"):
        proxy.connect(stranger)
    assert db.ids() == [1]


def test_a_tightened_policy_covers_a_statement_prepared_before_it(db, guard):
    proxy = guard(autocommit_writes="single")
    with connect(proxy.dsn) as client:
        client.run(Parse("INSERT INTO t VALUES ($1)", "s"), Sync).ok()
        client.run(Bind(1, statement="s"), Execute(), Sync).ok()
        proxy.reload(autocommit_writes="single", deny_tables=["*.t"])
        assert client.run(Bind(2, statement="s"), Execute(), Sync).rule == "not_allowed"
    assert db.ids() == [1]


@pytest.fixture
def narrow(guard):
    return guard(allow=["read"], tables=["public.*"], deny_tables=["hr.*"], deny_functions=["hr.*"])


def test_psql_describes_the_schema_under_table_rules(db, narrow):
    commands = [r"\d", r"\d+ accounts", r"\dt+", r"\di", r"\df", r"\dn", r"\du", r"\dp", r"\dT"]
    flags = [f"--command={command}" for command in commands]

    def psql(dsn):
        arguments = [db.server.binaries / "psql", "-X", "-v", "ON_ERROR_STOP=1", *flags, dsn]
        done = subprocess.run(arguments, capture_output=True, text=True, check=False)
        return done.stderr, done.stdout

    assert psql(narrow.dsn) == ("", psql(db.dsn)[1])


async def test_asyncpg_looks_up_a_type_under_table_rules(db, narrow):
    db.execute("CREATE TYPE mood AS ENUM ('calm')")
    connection = await asyncpg.connect(narrow.dsn)
    try:
        assert await connection.fetchval("SELECT $1::mood[]", ["calm"]) == ["calm"]
    finally:
        await connection.close()


def test_sqlalchemy_reflects_a_table_under_table_rules(narrow):
    engine = sqlalchemy.create_engine(narrow.dsn.replace("postgresql:", "postgresql+psycopg:"))
    table = sqlalchemy.Table("accounts", sqlalchemy.MetaData(), autoload_with=engine)
    engine.dispose()
    assert table.columns.keys() == ["id", "balance"]


def test_django_inspects_the_database_under_table_rules(db, guard, tmp_path):
    proxy = guard(allow=["read"], tables=["*.accounts"])  # Django never gives a schema
    settings = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": db.name,
        "USER": db.user,
        "PASSWORD": db.password,
        "HOST": proxy.host,
        "PORT": proxy.port,
    }
    (tmp_path / "settings.py").write_text(f"DATABASES = {{'default': {settings!r}}}")
    arguments = [sys.executable, "-m", "django", "inspectdb", "accounts", "--settings=settings"]
    models = subprocess.check_output(arguments, cwd=tmp_path, text=True)
    assert "balance = models.IntegerField()" in models
    assert "pgguard[" not in models
