"""A pinned search_path never hides a schema that the login sees without pgguard."""

import re
import tomllib

import pytest
from drivers.pgbouncer import start_pgbouncer
from session.common import refused, transact

from pgguard.demo.distance import DistantLink
from support.postgres import Endpoint
from support.wire import Describe, LoginError, Parse, Sync, dial

PURGE = "DELETE FROM users WHERE email NOT IN ('ann@x.test')"
BOTH = {"search_path": ["public", "extensions"], "tables": ["public.*"]}


@pytest.fixture(autouse=True)
def extensions(db):
    db.execute(f"""
        CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
        CREATE TABLE extensions.vault AS SELECT 'secret' AS word;
        GRANT ALL ON SCHEMA extensions TO agent; GRANT ALL ON extensions.vault TO agent;
        CREATE TABLE users (email extensions.citext);
        INSERT INTO users VALUES ('Ann@x.test'), ('bob@x.test');
        ALTER DATABASE {db.name} SET search_path = "$user", public, extensions
    """)


def emails(db):
    return db.column("SELECT email::text FROM users ORDER BY 1")


def advised(proxy, **startup):
    """The keys that the refusal of a login says to write."""
    with pytest.raises(LoginError, match="which hides") as refusal:
        dial(proxy, **startup)
    return tomllib.loads(re.search(r"search_path = \[.*\]", refusal.value.reply.error.message)[0])


def test_the_refusal_gives_a_line_under_which_the_work_is_right(db, guard, connect):
    proxy = guard(search_path=["public"], tables=["public.*"])
    keys = advised(proxy)
    assert keys == {"search_path": ["public", "extensions"]}
    proxy.reload(**keys, tables=["public.*"])
    transact(connect(proxy), PURGE).ok()
    assert emails(db) == ["Ann@x.test"]


def test_the_own_path_is_what_postgres_makes_of_the_settings(db, guard):
    proxy = guard(search_path=["public"])
    own = f"ALTER ROLE agent IN DATABASE {db.name} SET search_path = "
    db.execute(own + '"$user", pg_catalog, missing, closed, public, pg_temp')
    db.execute("CREATE SCHEMA closed")
    dial(proxy).each("TABLE users")
    db.execute("CREATE SCHEMA agent AUTHORIZATION agent")
    assert advised(proxy) == {"search_path": ["agent", "public"]}
    db.execute('CREATE SCHEMA "Köln ""x" AUTHORIZATION agent')
    db.execute(own + 'public, "Köln ""x"')
    assert advised(proxy, client_encoding="LATIN1") == {"search_path": ["public", 'Köln "x']}
    dial(proxy, options="-c search_path=public").each("TABLE users")


def test_observing_refuses_no_login(db, guard):
    dial(guard(search_path=["public"], mode="observe")).each(PURGE)
    assert emails(db) == ["Ann@x.test"]


def test_what_another_client_left_on_a_pooled_server_is_not_the_own_path(db, guard):
    with start_pgbouncer(db.server, "transaction") as port:
        other = Endpoint(db, port).connect()
        other.execute("SET search_path = information_schema", prepare=False)
        proxy = guard(search_path=["public"], upstream=f"postgresql://{Endpoint.host}:{port}")
        assert advised(proxy) == {"search_path": ["public", "extensions"]}
        proxy.reload(**BOTH)
        transact(dial(proxy), PURGE).ok()
        left = other.execute("SHOW search_path", prepare=False).fetchone()
    assert (emails(db), left) == (["Ann@x.test"], ("information_schema",))


@pytest.mark.parametrize(
    "before", [{}, BOTH, {"search_path": ["public"], "mode": "observe"}], ids=str
)
def test_a_reload_that_would_hide_a_schema_closes_the_session(db, guard, connect, before):
    proxy = guard(**before)
    writer, begun, vacuum, narrow = [connect(proxy) for _ in range(4)]
    begun.each("BEGIN")
    proxy.reload(search_path=["public"])
    replies = [writer.sql("BEGIN", PURGE, "COMMIT"), vacuum.sql("VACUUM t")]
    begun.each("COMMIT", "BEGIN")
    for reply in *replies, begun.sql(PURGE):
        assert reply.closed
        assert 'search_path = ["public", "extensions"]' in reply.error.message
    assert emails(db) == ["Ann@x.test", "bob@x.test"]
    proxy.reload(search_path=["extensions", "public"])
    narrow.each("VACUUM t")
    assert narrow.sql("SHOW search_path").value == "extensions, public, pg_temp"


def test_a_reload_that_hides_nothing_keeps_the_session(db, guard, connect):
    proxy = guard()
    client = connect(proxy)
    proxy.reload(search_path=["extensions", "public"])
    assert client.sql("SELECT current_schema()").value == "extensions"
    transact(client, PURGE).ok()
    assert emails(db) == ["Ann@x.test"]


def test_a_bare_name_reaches_no_forbidden_table_further_along_the_path(db, guard, connect):
    client = connect(guard(**BOTH, temporary_objects=True))
    function = "CREATE FUNCTION pg_temp.f() RETURNS text LANGUAGE sql AS 'TABLE vault'"
    for sql in [
        *["TABLE vault", "SELECT * FROM users, vault", "COPY vault TO STDOUT", function],
        *["UPDATE vault SET word = ''", "TRUNCATE vault", "ALTER TABLE vault RENAME TO safe"],
        *["PREPARE p AS TABLE vault", "DECLARE c CURSOR FOR TABLE vault"],
        "CREATE TEMP TABLE copied AS TABLE vault",
    ]:
        error = refused(transact(client, "INSERT INTO t VALUES (1)", sql), "not_allowed")
        assert "the table extensions.vault" in error.message, sql
        client.sql("ROLLBACK")
    refused(client.sql("VACUUM vault"), "not_allowed")
    assert transact(client, "TABLE users", "LOCK vault").sqlstate == "42P01"
    assert (db.column("TABLE extensions.vault"), db.ids()) == (["secret"], [])


def test_a_bare_name_is_judged_by_what_it_means_now(db, guard, connect):
    db.execute("CREATE TABLE vault AS SELECT 'open' AS word")
    client = connect(guard(**BOTH))
    client.each("PREPARE p AS TABLE vault")
    assert client.sql("EXECUTE p").value == "open"
    db.execute("DROP TABLE public.vault")
    refused(client.sql("EXECUTE p"), "not_allowed")
    refused(client.run(Parse("TABLE vault", "s"), Describe("S", "s"), Sync), "not_allowed")


def test_bare_names_serve_locks_and_schema_changes(db, guard, connect):
    client = connect(guard(**BOTH))
    made = ["CREATE TABLE made (id int)", "ALTER TABLE made RENAME TO kept"]
    transact(client, "LOCK users", PURGE, "LOCK users", *made, "INSERT INTO kept VALUES (1)").ok()
    assert (emails(db), db.column("TABLE public.kept")) == (["Ann@x.test"], [1])


def test_a_table_is_not_created_in_a_forbidden_schema(db, guard, connect):
    path = ["missing", "extensions", "public"]
    client = connect(guard(search_path=path, tables=["missing.*", "public.*"]))
    refused(transact(client, "CREATE TABLE made (id int)"), "not_allowed")
    assert db.value("SELECT count(*) FROM pg_class WHERE relname = 'made'") == 0


def test_write_tables_holds_for_bare_names(db, guard, connect):
    client = connect(guard(search_path=BOTH["search_path"], write_tables=["public.*"]))
    transact(client, "TABLE vault", PURGE).ok()
    refused(transact(client, "DELETE FROM vault"), "not_allowed")
    assert (emails(db), db.column("TABLE extensions.vault")) == (["Ann@x.test"], ["secret"])


def test_judging_a_bare_name_costs_no_round_trip(db, guard, connect):
    with DistantLink(db.server.port) as link:
        client = connect(guard(**BOTH, upstream=link.url))
        assert link.count(lambda: client.sql("TABLE users").ok()) == 1
        client.close()
