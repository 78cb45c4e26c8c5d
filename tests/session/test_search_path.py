"""A pinned search_path decides what bare names mean, whatever the client or its role has set."""

import pytest
from session.common import failed, refused, transact

from pgguard.demo.distance import DistantLink
from support.wire import Bind, Describe, Execute, LoginError, Parse, Sync, X, dial

PINNED = {"search_path": ["shop"], "tables": ["shop.*"]}
WHERE = "SELECT place FROM items"


@pytest.fixture(autouse=True)
def schemas(db):
    """The role's own path leads nowhere."""
    for schema in "shop", "hr":
        db.execute(f"""
            CREATE SCHEMA {schema};
            CREATE TABLE {schema}.items AS SELECT '{schema}' AS place;
            CREATE FUNCTION {schema}.wander() RETURNS text LANGUAGE sql AS
                $$ SELECT set_config('search_path', 'hr', false) $$
        """)
    db.execute("CREATE TABLE shop.only_here (id int)")
    db.execute("GRANT ALL ON SCHEMA shop, hr TO agent")
    for table in "shop.items", "shop.only_here", "hr.items":
        db.execute(f"ALTER TABLE {table} OWNER TO agent")
    db.execute(f"ALTER DATABASE {db.name} SET search_path = nowhere")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"allow": ["read"]},
        {"max_rows_changed": 5},
        {"recovery": "savepoint"},
        {"isolation": "serializable"},
        {"statement_timeout": "1m", "lock_timeout": "1m"},
    ],
    ids=str,
)
def test_bare_names_stay_in_the_pinned_schema(db, guard, connect, keys):
    role = db.create_role("ROLE agent")
    db.execute(f"GRANT USAGE ON SCHEMA shop, hr TO {role}")
    db.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA shop, hr TO {role}")
    client = connect(guard(**PINNED, **keys))
    for step in [
        *["SELECT 1", "RESET ALL", "DISCARD ALL", "RESET search_path", "SELECT wander()"],
        *["BEGIN", "RESET ALL", "SAVEPOINT a", "SELECT wander()", "ROLLBACK TO a"],
        *["SET search_path TO DEFAULT", "COMMIT AND CHAIN", "ROLLBACK", f"SET ROLE {role}"],
    ]:
        client.sql(step).ok()
        assert client.sql(WHERE).value == "shop", step
        assert client.sql("SELECT count(*) FROM only_here").value == "0", step
    assert client.sql("RESET ALL", WHERE).rows == [("shop",)]
    assert client.sql("SHOW search_path").value == "shop, pg_temp"
    assert client.sql("SHOW transaction_read_only").value == "off"  # drivers pick a host by it
    for table in "hr.items", "pg_stat_activity", "pg_shadow":
        refused(client.sql(f"SELECT FROM {table}"), "not_allowed")


@pytest.mark.parametrize("recovery", ["rollback", "savepoint"])
def test_a_read_after_a_failure_is_pinned_too(guard, connect, recovery):
    client = connect(guard(**PINNED, recovery=recovery))
    client.each("BEGIN")
    for _ in range(2):
        failed(client.sql("SELECT nope FROM items"), "42703")
        assert client.sql(WHERE).value == "shop"


def test_writes_and_maintenance_reach_the_pinned_schema(db, guard, connect):
    client = connect(guard(search_path=["shop"]))
    transact(client, "LOCK only_here", "UPDATE items SET place = 'moved'").ok()
    client.each("VACUUM only_here", "CREATE INDEX CONCURRENTLY made ON items (place)")
    failed(client.sql("VACUUM missing"), "42P01", "I")
    assert db.column("SELECT * FROM shop.items UNION ALL SELECT * FROM hr.items") == ["moved", "hr"]
    assert db.value("SELECT schemaname FROM pg_indexes WHERE indexname = 'made'") == "shop"


def test_a_statement_is_described_and_run_in_later_transactions(guard):
    client = dial(guard(**PINNED))
    client.run(Parse("SELECT id FROM only_here", "s"), Sync).ok()
    client.run(Describe("S", "s"), Sync).ok()
    assert client.run(Bind(statement="s"), Execute(), Sync).ok().tags == ["SELECT 0"]


def test_the_pin_takes_no_snapshot_ahead_of_the_client(db, guard, connect):
    client = connect(guard(**PINNED, lock_timeout="1m"))
    client.each("BEGIN", "SHOW search_path", "LOCK items IN ACCESS SHARE MODE")
    client.each("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SAVEPOINT a")
    db.execute("UPDATE shop.items SET place = 'later'")
    assert client.sql(WHERE).value == "later"


def test_another_path_is_refused_and_the_same_is_not(guard, connect):
    client = connect(guard(**PINNED))
    for sql in [
        *["SET search_path = hr", "SET LOCAL search_path = shop, hr", "SET SCHEMA 'hr'"],
        *["SET search_path = 'shop, pg_temp'", "SET search_path = pg_temp, shop"],
        *['SET "Search_Path" = "SHOP"', "SELECT set_config('search_path', '', false)"],
        *["SELECT set_config('search' || '_path', 'hr', false)", "SET search_path = ''"],
        "SELECT set_config('search_path', lower('HR'), true)",
    ]:
        assert "pins search_path to shop" in refused(client.sql(sql), "not_allowed").message, sql
    client.each("SET search_path = SHOP", "SET search_path TO 'shop', pg_temp", "SET SCHEMA 'shop'")
    client.each("SELECT set_config('search_path', ' \"shop\" ', false)", "SET work_mem = '8MB'")


def test_a_bound_path_is_judged_by_its_value(guard):
    client = dial(guard(**PINNED))
    named, unnamed = "SELECT set_config('search_path', $1, true)", "SELECT set_config($1, $2, true)"
    client.run(X(named, '"shop", "shop"'), X(unnamed, "search_path", "shop"), Sync).ok()
    client.run(X(unnamed, "app.user", "{}"), Sync).ok()
    refused(client.run(X(named, "hr"), Sync), "not_allowed")
    refused(client.run(X(unnamed, "search_path", "hr"), Sync), "not_allowed")


@pytest.mark.parametrize(
    "startup",
    [{"options": f"{flag}={{}}"} for flag in ("-c search_path", "-csearch_path", "--search-path")]
    + [{"search_path": "{}"}],
    ids=str,
)
def test_a_dsn_may_only_repeat_the_path(guard, startup):
    proxy = guard(**PINNED)
    with pytest.raises(LoginError, match="pins search_path"):
        dial(proxy, **{name: value.format("hr") for name, value in startup.items()})
    client = dial(proxy, **{name: value.format("shop") for name, value in startup.items()})
    assert client.sql(WHERE).value == "shop"


def test_a_temporary_table_takes_no_permanent_ones_name(db, guard, connect):
    client = connect(guard(search_path=["shop"]))
    error = refused(transact(client, "CREATE TEMP TABLE items (place text)"), "not_allowed")
    assert "shop.items" in error.message
    transact(client, "DO $$ BEGIN CREATE TEMP TABLE items AS SELECT 'temp' place; END $$").ok()
    assert client.sql(WHERE).value == "shop"


def test_a_bare_name_is_judged_in_the_first_schema_that_holds_it(guard):
    client = dial(guard(search_path=["hr", "shop"], tables=["shop.*", "hr.notes"]))
    assert "shop.items" in refused(client.sql(WHERE), "not_allowed").message


def test_observing_judges_by_the_path_and_sets_nothing(guard):
    proxy = guard(**PINNED, mode="observe")
    assert dial(proxy, options="-c search_path=hr").sql(WHERE).value == "hr"
    assert proxy.metric("pgguard_refusals_total") == 0


@pytest.mark.parametrize("keys", [{}, {"allow": ["read"]}, {"max_rows_changed": 5}], ids=str)
def test_a_pin_costs_a_read_no_round_trip(db, guard, connect, keys):
    with DistantLink(db.server.port) as link:
        client = connect(guard(**PINNED, **keys, lock_timeout="1m", upstream=link.url))
        assert link.count(lambda: client.sql(WHERE).ok()) == 1
        client.each("BEGIN")
        assert link.count(lambda: client.sql(WHERE).ok()) == 1
        client.close()


def test_a_reload_closes_only_the_sessions_that_chose_another_path(guard):
    proxy = guard()
    plain, same, by_set = dial(proxy), dial(proxy), dial(proxy)
    by_dsn = dial(proxy, options="-c search_path=hr")
    same.each("SET search_path = shop")
    by_set.each("SET search_path = hr")
    proxy.reload(**PINNED)
    assert [plain.sql(WHERE).value, same.sql(WHERE).value] == ["shop", "shop"]
    for client in by_set, by_dsn:
        reply = client.sql(WHERE)
        assert reply.closed
        assert "pins another search_path" in reply.error.message
