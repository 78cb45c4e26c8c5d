"""The journal's coverage lasts through deploys, and never gets in the way of one."""

import json

import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from support import program, psql, release, run, wait_until
from support.journal import Journaled, Proxied, undo, watch

EVENTS = """
    CREATE TABLE events (day int, id int, note text, PRIMARY KEY (day, id)) PARTITION BY LIST (day);
    CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1)
"""
RECORDED = "SELECT count(*) FROM pgguard.journal_rows"


def states(cli):
    tables = json.loads(cli("journal", "status", "--json").stdout)["tables"]
    return {each["name"].removeprefix("public."): each["state"] for each in tables}


@pytest.fixture
def app(db, cli):
    """The tables' owner, straight to Postgres. The ledger is another's, and no superuser's."""
    owner = db.create_role()
    db.execute(f"CREATE SCHEMA pgguard AUTHORIZATION {owner}")
    assert cli("ledger", "install", user=owner).exit_code == 0
    connection = db.connect()
    connection.execute(EVENTS)
    assert cli("journal", "watch", "public.*", user="agent").exit_code == 0
    return connection


@pytest.mark.parametrize(
    "making",
    [
        "CREATE TABLE made (id int PRIMARY KEY); INSERT INTO made VALUES (1)",
        "CREATE TABLE made AS SELECT 1 AS id",
        "DO $$ BEGIN EXECUTE 'CREATE TABLE made (id int)'; INSERT INTO made VALUES (1); END $$",
        "CREATE TABLE made (id int) PARTITION BY LIST (id);"
        "CREATE TABLE part PARTITION OF made DEFAULT; INSERT INTO made VALUES (1)",
    ],
)
def test_a_table_made_through_pgguard_is_watched_when_it_commits(db, guard, app, making):
    agent = Proxied(guard(journal=True).connect())
    agent.commit(making)
    undo(db, agent.commit("DELETE FROM made")["id"])
    assert db.column("TABLE made") == [1]


def test_a_table_is_followed_into_a_pattern_and_to_a_new_key(db, guard, app, cli):
    db.execute("CREATE SCHEMA staging AUTHORIZATION agent")
    agent = Proxied(guard(journal=True).connect())
    agent.commit("CREATE TABLE staging.made AS SELECT 1 AS id, 2 AS other")
    assert states(cli)["staging.made"] == "unwatched"
    agent.commit("ALTER TABLE staging.made SET SCHEMA public")
    agent.commit("ALTER TABLE made ADD PRIMARY KEY (id)")
    agent.commit("ALTER TABLE made DROP CONSTRAINT made_pkey, ADD PRIMARY KEY (other)")
    undo(db, agent.commit("UPDATE made SET id = 5")["id"])
    assert db.rows("TABLE made") == [(1, 2)]


def test_a_partition_that_the_application_makes_is_watched_at_once(db, guard, app, cli):
    app.execute("""
        CREATE TABLE events_2 PARTITION OF events FOR VALUES IN (2);
        INSERT INTO events VALUES (1, 1, 'a'), (2, 1, 'b'), (2, 2, 'c')
    """)
    before = db.rows("TABLE events ORDER BY 1, 2")
    agent = Proxied(guard(journal=True).connect())
    work = agent.commit(
        "UPDATE events SET note = 'x' WHERE id = 2; DELETE FROM events WHERE id = 1"
    )
    assert db.value(RECORDED) == 3
    undo(db, work["id"])
    assert db.rows("TABLE events ORDER BY 1, 2") == before


@pytest.mark.parametrize("event_trigger", [False, True])
def test_watched_tables_can_be_attached_and_detached_and_record_once(db, app, cli, event_trigger):
    app.execute("""
        CREATE TABLE plain (note text, id int, day int, PRIMARY KEY (day, id));
        CREATE TABLE nested (LIKE events INCLUDING ALL) PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF nested FOR VALUES IN (1)
    """)
    assert cli("journal", "watch", *["--event-trigger"] * event_trigger).exit_code == 0
    app.execute("""
        ALTER TABLE events ATTACH PARTITION plain FOR VALUES IN (2);
        ALTER TABLE events ATTACH PARTITION nested FOR VALUES IN (3);
        CREATE TABLE later PARTITION OF nested FOR VALUES IN (2)
    """)
    work = Journaled(db.connect()).commit("INSERT INTO events VALUES (1,1), (2,1), (3,1), (3,2)")
    assert (work["undoable"], db.value(RECORDED)) == (True, 4)
    app.execute("ALTER TABLE events DETACH PARTITION nested")
    app.execute("ALTER TABLE events DETACH PARTITION plain CONCURRENTLY")
    assert set(states(cli).values()) == {"watched"}


def test_one_partition_can_be_left_out(db, app, cli):
    app.execute("CREATE TABLE events_2 PARTITION OF events FOR VALUES IN (2)")
    assert cli("journal", "ignore", "events_2").exit_code == 0
    app.execute("ALTER TABLE ONLY events DISABLE TRIGGER USER")
    assert cli("journal", "watch").exit_code == 0  # which gives the parent a new trigger
    assert states(cli)["events_2"] == "ignored"
    assert Journaled(db.connect()).commit("INSERT INTO events VALUES (1, 1), (2, 1)")["undoable"]
    assert db.value(RECORDED) == 1
    assert cli("journal", "unwatch", "events").exit_code == 0
    assert (
        db.value("SELECT count(*) FROM pg_trigger WHERE tgrelid::regclass::text ~ '^events'") == 0
    )


def test_watch_with_no_pattern_applies_those_stored(db, app, cli):
    cli("journal", "unwatch", "t*")
    app.execute("CREATE TABLE made (); CREATE TABLE temporary_use ()")
    db.execute("CREATE SCHEMA other; CREATE TABLE other.made ()")
    assert "Now watched: public.made\n" in cli("journal", "watch", user="agent").stdout
    unwatched = {name for name, state in states(cli).items() if state != "watched"}
    assert unwatched == {"t", "transfers", "temporary_use", "other.made"}
    assert "watch public.* (by agent), unwatch *.t*." in cli("journal", "status").stdout


def test_the_event_trigger_watches_what_the_application_makes(db, app, cli):
    refused = cli("journal", "watch", "--event-trigger", user="agent")
    assert (refused.exit_code, "takes a superuser" in refused.stderr) == (1, True)
    assert cli("journal", "watch", "--event-trigger").exit_code == 0
    notices = []
    app.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    app.execute("CREATE TABLE made AS SELECT 1 AS id, 'a' AS note; CREATE TEMP TABLE scratch ()")
    app.execute("ALTER TABLE made ADD PRIMARY KEY (id)")
    undo(db, Journaled(db.connect()).commit("UPDATE made SET note = 'b'")["id"])
    assert (db.rows("TABLE made"), notices) == ([(1, "a")], [])
    assert cli("journal", "watch", "--no-event-trigger").exit_code == 0
    app.execute("CREATE TABLE later ()")
    assert states(cli)["later"] == "unwatched"


def test_ddl_goes_through_whatever_stops_the_event_trigger(db, app, cli):
    cli("journal", "watch", "--event-trigger")
    with db.connect("postgres") as installer:
        installer.execute("SELECT pg_advisory_lock(x'0070676775617264'::bigint)")
        app.execute("CREATE TABLE during_install (id int PRIMARY KEY)")
    db.execute("REVOKE USAGE ON SCHEMA pgguard FROM PUBLIC")
    app.execute("CREATE TABLE locked_out ()")
    assert [states(cli)[name] for name in ("during_install", "locked_out")] == [
        "watched",
        "unwatched",
    ]


def test_a_table_dumped_alone_restores_where_the_event_trigger_is(db, new_db, app):
    app.execute("CREATE TABLE made (id int PRIMARY KEY, note text)")
    dumping = [program("pg_dump"), "--table=made", "--table=events*", db.admin_dsn]
    other = new_db()
    other.install_ledger()
    for each, flags in ((db, []), (other, ["--event-trigger"])):
        command = ["journal", "watch", "public.*", "--dsn", each.admin_dsn, *flags]
        assert CliRunner().invoke(main, command).exit_code == 0
    assert psql(other.admin_dsn, input=run(*dumping).stdout).stderr == ""
    work = Journaled(other.connect()).commit(
        "INSERT INTO made VALUES (1); INSERT INTO events VALUES (1, 1)"
    )
    assert (work["undoable"], other.value(RECORDED)) == (True, 2)


def test_a_new_table_that_the_journal_would_expose_is_not_watched(db, guard, cli):
    backup = db.create_role()
    db.execute(f"{EVENTS}; ALTER TABLE events OWNER TO agent")
    db.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {backup}")
    db.execute(f"GRANT SELECT ON ALL SEQUENCES IN SCHEMA public TO {backup}")
    cli("ledger", "install")
    cli("journal", "watch", "public.*")
    agent, notices = Proxied(guard(journal=True).connect()), []
    agent.connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    agent.commit("CREATE TABLE secret (); CREATE TABLE hid PARTITION OF events FOR VALUES IN (2)")
    assert [states(cli)[name] for name in ("secret", "hid")] == ["unwatched"] * 2
    assert f"public.secret is not watched, because the role {backup} can read" in notices[0]


def test_the_metrics_show_an_unwatched_table_and_a_write_to_it(db, guard, app):
    app.execute("CREATE TABLE made (id int)")
    proxy = guard(
        journal=True, flags=["--approvals-dsn", db.dsn_for(db.create_role("IN ROLE pg_monitor"))]
    )
    wait_until(lambda: proxy.metric("pgguard_unwatched_tables") == 1)
    agent = Proxied(proxy.connect())
    agent.commit("INSERT INTO t VALUES (1)")
    agent.commit("INSERT INTO made VALUES (1)")
    assert proxy.metric("pgguard_unwatched_writes_total") == 1
    assert [each["table"] for each in proxy.events("unwatched_write")] == ["public.made"]


def test_what_the_last_release_watched_stays_so_and_gains_its_new_partitions(db, cli):
    db.connect().execute(EVENTS)
    release.LAST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    release.LAST.pgguard("journal", "watch", "events", "t", "--dsn", db.admin_dsn)
    assert cli("ledger", "install").stderr == ""
    db.execute("CREATE TABLE events_2 PARTITION OF events FOR VALUES IN (2)")
    assert cli("journal", "watch").exit_code == 0
    watched = {name for name, state in states(cli).items() if state == "watched"}
    assert watched == {"t", "events_1", "events_2"}


def test_a_snapshot_from_before_a_partitions_own_trigger_does_not_count_rows_twice(db, app, cli):
    app.execute("CREATE TABLE events_2 PARTITION OF events FOR VALUES IN (2)")
    early = Journaled(db.connect()).begin("SELECT 1", level="REPEATABLE READ")
    assert "Now watched: public.events_2" in cli("journal", "watch").stdout
    why_not = early.commit("INSERT INTO events VALUES (2, 1)")["why_not"]
    assert why_not == "public.events_2 was altered after this transaction began"


def test_a_foreign_partition_can_be_added_and_is_never_taken_for_recorded(db):
    db.execute("""
        CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
        CREATE TABLE spread (id int) PARTITION BY LIST (id)
    """)
    watch(db, "spread")
    db.execute("CREATE FOREIGN TABLE far PARTITION OF spread DEFAULT SERVER nowhere")
    with db.connect("postgres", options="-c search_path=pg_catalog") as admin:
        query = "SELECT working FROM pgguard.journal_trigger('public.far'::regclass)"
        assert admin.execute(query).fetchone() == (False,)
