"""The journal keeps an update's key and changed columns, whatever becomes of the table."""

import json

import pytest
from psycopg.types.json import Jsonb

from pgguard.undo import history
from support import release
from support.journal import Journaled, Proxied, add_approver, undo, watch

BODY = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 3200) WHERE n > 0)"
DOCS = f"""
    CREATE TABLE docs (id int PRIMARY KEY, body text, seen int, "loop" text);
    INSERT INTO docs SELECT n, {BODY}, 0, 'x' FROM generate_series(1, 20) AS n
"""
CONTENTS = "SELECT md5(docs::text) FROM docs ORDER BY 1"
TOAST_READS = """
    SELECT pg_stat_get_xact_blocks_fetched(reltoastrelid) FROM pg_class WHERE relname = 'docs'
"""
WHOLE = {"keep": {}, "others": []}
RECORDERS = "SELECT count(*) FROM pg_proc WHERE proname ~ '^journal_record_'"


def images(db):
    return db.rows("SELECT before, after FROM pgguard.journal_rows ORDER BY changed_at")


def state(cli, name):
    tables = json.loads(cli("journal", "status", "--json").stdout)["tables"]
    return next(each["state"] for each in tables if each["name"] == f"public.{name}")


@pytest.fixture
def docs(db):
    db.execute(DOCS)
    watch(db)
    return Journaled(db.connect())


def test_large_values_that_stay_are_neither_read_nor_recorded_also_by_an_undo(db, docs):
    before = db.rows(CONTENTS)
    docs.begin("UPDATE docs SET seen = seen + 1")
    assert docs.call(TOAST_READS) == (0,)
    work = history.find(db.connect("postgres"), docs.commit()["id"])
    undoer = db.connect("postgres")
    with undoer.transaction():
        undoer.execute("SELECT pgguard.undo(%s, false, '{}', true)", [Jsonb({work.id: WHOLE})])
        assert undoer.execute(TOAST_READS).fetchall() == [(0,)]
    assert db.rows(CONTENTS) == before
    assert (len(images(db)), images(db)[0]) == (40, ("(1,,0,)", "(1,,1,)"))
    assert max(len(image) for pair in images(db) for image in pair) < 10


def test_one_changed_body_among_many_is_the_only_one_kept(db, docs):
    before = db.rows(CONTENTS)
    receipt = docs.commit(
        "UPDATE docs SET seen = 1, body = CASE id WHEN 7 THEN reverse(body) ELSE body END"
    )
    assert undo(db, receipt["id"]).state == "undone"
    assert db.rows(CONTENTS) == before
    assert sum(len(image) > 10 for pair in images(db) for image in pair) == 4


def test_a_changed_body_is_kept_when_the_server_does_not_count(db, docs):
    before = db.rows(CONTENTS)
    admin = Journaled(db.connect("postgres", options="-c track_counts=off"))
    undo(db, admin.commit("UPDATE docs SET body = reverse(body) WHERE id = 1")["id"])
    assert db.rows(CONTENTS) == before


@pytest.mark.parametrize(
    ("change", "is_watched"),
    [
        ("ADD later int DEFAULT 5", True),
        ("DROP loop", True),
        ("RENAME body TO text", True),
        ("RENAME id TO number", True),
        ("ALTER seen TYPE bigint, ALTER id TYPE bigint", True),
        ("DROP body, ADD body int DEFAULT 3", True),
        ("DROP CONSTRAINT docs_pkey", False),
        ("DROP CONSTRAINT docs_pkey, ADD PRIMARY KEY (id, seen)", False),
        ("DROP CONSTRAINT docs_pkey, ADD later serial PRIMARY KEY", False),
        ("RENAME id TO x; ALTER TABLE docs RENAME loop TO id", False),
    ],
)
def test_a_table_stays_watched_through_its_migrations_unless_the_key_changes(
    db, docs, cli, change, is_watched
):
    docs.commit("UPDATE docs SET seen = 1")  # so that this connection has plans for the old shape
    db.execute(f"ALTER TABLE docs {change}")
    assert state(cli, "docs") == ("watched" if is_watched else "broken")
    if not is_watched:
        assert not docs.commit("UPDATE docs SET seen = 2")["undoable"]
        assert cli("journal", "watch", "docs").exit_code == 0
    before = db.rows(CONTENTS)
    for client in (docs, Journaled(db.connect())):
        receipt = client.commit("UPDATE docs SET seen = seen + 1", "UPDATE docs SET seen = 9")
        assert undo(db, receipt["id"]).state == "undone"
        assert db.rows(CONTENTS) == before


def test_a_column_that_becomes_a_domain_runs_no_check_as_the_ledgers_owner(db):
    agent = Journaled(db.connect())
    agent.execute("""
        CREATE FUNCTION trip() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
            IF current_user <> 'agent' THEN RAISE 'it ran as %', current_user; END IF;
            RETURN true;
        END $$;
        CREATE DOMAIN checked AS text NOT NULL CHECK (public.trip());
        CREATE TABLE mine (id int PRIMARY KEY, was checked, becomes text, n int);
        INSERT INTO mine VALUES (1, 'a', 'b', 0)
    """)
    watch(db)
    agent.commit("UPDATE mine SET n = 1")
    agent.execute("ALTER TABLE mine ALTER becomes TYPE checked")
    agent.commit("UPDATE mine SET n = 2")
    Journaled(db.connect()).commit("UPDATE mine SET n = 3")
    assert [after for _, after in images(db)] == ["(1,,,1)", "(1,,b,2)", "(1,,,3)"]


def test_like_tables_share_a_recorder_and_an_install_drops_unused_ones(db):
    db.execute("""CREATE TABLE "a'%\\" (id int PRIMARY KEY, "$$""\n%s" text)""")
    db.execute("""CREATE TABLE b (LIKE "a'%\\" INCLUDING ALL)""")
    watch(db, "a'*", "b")
    db.install_ledger()
    assert db.value(RECORDERS) == 1
    Journaled(db.connect()).commit("INSERT INTO b VALUES (1, 'x'); UPDATE b SET id = id")
    assert images(db) == [(None, "(1,x)"), ("(1,)", "(1,)")]
    assert db.value("SELECT count(DISTINCT row_key) FROM pgguard.journal_rows") == 1
    db.execute("""DROP TABLE "a'%\\", b""")
    db.install_ledger()
    assert db.value(RECORDERS) == 0


def test_a_trigger_that_a_replication_role_would_silence_is_broken_until_watched(db, agent, cli):
    db.execute("ALTER TABLE orders ENABLE TRIGGER ALL")
    admin = Journaled(db.connect("postgres"))
    silenced = [
        "INSERT INTO t SELECT count(*) FROM t; SET LOCAL session_replication_role = replica",
        "UPDATE orders SET total = total + 1; SET LOCAL session_replication_role = origin",
    ]
    assert admin.commit(*silenced)["why_not"] == "public.orders is not watched"
    assert state(cli, "orders") == "broken"
    assert "public.orders counts as unwatched" in cli("ledger", "install").stderr
    cli("journal", "watch", "orders")
    assert undo(db, admin.commit(*silenced)["id"]).state == "undone"
    assert db.value("SELECT min(total) FROM orders") == 11


def test_a_sum_of_a_virtual_column_is_not_taken_for_conserved(db):
    if int(db.value("SHOW server_version_num")) < 180000:
        pytest.skip("virtual columns came with Postgres 18")
    db.execute("ALTER TABLE accounts ADD cents numeric GENERATED ALWAYS AS (balance * 100) VIRTUAL")
    watch(db)
    agent = Journaled(db.connect()).begin("UPDATE accounts SET balance = balance + 1")
    assert agent.sum_change("cents", "public.accounts")[::2] == (None, "virtual")
    undo(db, agent.commit()["id"])
    assert db.balances() == [500, 0]


@pytest.mark.parametrize(
    ("work", "counts", "columns"),
    [
        ("UPDATE k SET a = 5; UPDATE k SET b = 6; UPDATE k SET a = id", [0, 2, 0], ["b"]),
        ("UPDATE k SET a = 5; UPDATE k SET b = 6; UPDATE k SET a = id, b = 0", [0, 0, 0], []),
        ("INSERT INTO k VALUES (3); UPDATE k SET a = 1 WHERE id = 3", [1, 0, 0], []),
        ("UPDATE k SET a = 5; DELETE FROM k WHERE id = 1", [0, 1, 1], ["a"]),
        ("DELETE FROM k; INSERT INTO k VALUES (1, 1, 7), (2, 2, 0)", [0, 1, 0], ["b"]),
        ("UPDATE k SET id = id + 10", [0, 2, 0], ["id"]),
        (
            "INSERT INTO k VALUES (3); UPDATE k SET id = 4 WHERE id = 3;DELETE FROM k WHERE id = 1",
            [1, 0, 1],
            [],
        ),
        ("UPDATE keyless SET b = 1; UPDATE keyless SET b = 2", [0, 3, 0], ["b"]),
        ("DELETE FROM keyless; INSERT INTO keyless VALUES (5, 5)", [1, 0, 3], []),
    ],
)
def test_a_tables_net_counts_follow_each_column(db, work, counts, columns):
    db.execute("""
        CREATE TABLE k (id int PRIMARY KEY, a int, b int);
        INSERT INTO k VALUES (1, 1, 0), (2, 2, 0);
        CREATE TABLE keyless (a int, b int); INSERT INTO keyless VALUES (1, 0), (1, 0), (2, 0)
    """)
    watch(db, "k*")
    admin = Journaled(db.connect("postgres"))
    table = "keyless" if "keyless" in work else "k"
    for level in ("READ COMMITTED", "SERIALIZABLE"):
        admin.begin(work, level=level)
        net = admin.call(f"SELECT * FROM pgguard.journal_net_of('{table}'::regclass)")
        assert net == (counts, columns)
        admin.rollback()


def test_net_counts_are_gross_for_a_role_that_cannot_read_the_table(db):
    db.execute("CREATE TABLE k (id int PRIMARY KEY, a int); INSERT INTO k VALUES (1, 1)")
    db.execute("REVOKE SELECT ON k FROM agent")
    watch(db, "k")
    db.execute("""
        CREATE FUNCTION net() RETURNS text SECURITY DEFINER
        RETURN pgguard.journal_net_of('k'::regclass)::text
    """)
    agent = Journaled(db.connect()).begin("UPDATE k SET a = 2; UPDATE k SET a = 1")
    assert agent.call("SELECT net()") == ('("{0,2,0}",{})',)


def test_work_that_the_last_release_journaled_can_be_undone_after_the_upgrade(db, guard, cli):
    owner = db.create_role()
    db.execute(f"CREATE SCHEMA pgguard AUTHORIZATION {owner}; {DOCS}")
    db.execute(f"ALTER TABLE docs OWNER TO {owner}")
    release.LAST.pgguard("ledger", "install", "--dsn", db.dsn_for(owner))
    release.LAST.pgguard("journal", "watch", "docs", "accounts", "--dsn", db.admin_dsn)
    add_approver(db, "agent")
    before = db.rows(CONTENTS), db.balances()
    work = [
        "UPDATE docs SET seen = seen + 1 WHERE id < 3; UPDATE docs SET loop = seen WHERE id < 3",
        "DELETE FROM docs WHERE id = (SELECT max(id) FROM docs); UPDATE accounts SET balance = 1",
    ]
    receipts = [Proxied(guard(env=release.LAST.env(), journal=True).connect()).commit(*work)]

    upgrade = cli("ledger", "install", user=owner)

    assert upgrade.stdout.startswith("Upgraded to ledger version 3")
    assert "public.accounts records more than the columns that change" in upgrade.stderr
    assert "docs" not in upgrade.stderr
    receipts.append(Proxied(guard(journal=True).connect()).commit(*work))
    assert ("(1,,1,)", "(1,,2,)") in images(db)
    assert undo(db, *[each["id"] for each in receipts], user="agent").state == "undone"
    assert (db.rows(CONTENTS), db.balances()) == before
