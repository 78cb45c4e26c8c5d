"""`pgguard journal log`: what happened to a row, for those who may read it."""

import json

import pytest

from pgguard.approvals import requests
from support import program, psql, release, run
from support.approvals import request_in
from support.journal import Journaled, Proxied, add_approver, undo, watch


@pytest.fixture
def log(cli):
    def changes(table, *key, flags=(), user="postgres"):
        keys = [f"--key={each}" for each in key]
        result = cli("journal", "log", "--json", "--table", table, *keys, *flags, user=user)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["changes"]

    return changes


def images(changes):
    return [(each["before"], each["after"]) for each in changes]


def test_a_rows_history_says_when_who_for_whom_how_who_approved_and_who_undid(
    db, guard, agent, cli, log
):
    approver = db.create_role("IN ROLE agent")
    add_approver(db, approver)
    proxy = guard(journal=True, approve_above_rows=1, audit_settings=["app.end_user"])
    client = Proxied(proxy.connect())
    first = client.commit("SET app.end_user = 'ann'; UPDATE customers SET name = 'A' WHERE id = 1")
    client.commit("RESET app.end_user; UPDATE customers SET name = 'B' WHERE id = 2")
    both = "UPDATE customers SET email = NULL WHERE id < 3"
    with pytest.raises(Exception, match="approval_required") as held:
        client.commit(both)
    request = request_in(str(held.value))
    requests.decide(db.connect(approver), request, True)
    second = client.commit(both)
    undone = undo(db, second["id"], user=approver).receipt["id"]

    found = log("customers", "id=1", user=approver)

    assert [each["receipt"] for each in found] == [undone, second["id"], first["id"]]
    assert images(found)[1:] == [
        ({"id": "1", "email": "a@x"}, {"id": "1", "email": None}),
        ({"id": "1", "name": "Ann"}, {"id": "1", "name": "A"}),
    ]
    assert (found[2]["user"], found[2]["settings"]) == ("agent", {"app.end_user": "ann"})
    assert (found[1]["approval"]["by"], found[1]["undone"][0]["by"]) == (approver, approver)
    text = cli("journal", "log", "--table=public.customers", "--key=1").stdout
    for words in [
        f"{first['id']}, by agent for app.end_user = ann\n  update public.customers (id = '1')",
        "    email: 'a@x' -> NULL\n  | UPDATE customers SET email = ",
        f"Approved by {approver} at ",
        f"Undone by {approver} at ",
    ]:
        assert words in text
    assert len(log("customers", flags=["--user=agent"])) == 4
    assert len(log("customers", "id=1", flags=["--since", found[1]["at"]])) == 2
    assert len(log("customers", flags=["--until", found[2]["at"]])) == 1
    assert "the newest 1." in cli("journal", "log", "--table=customers", "--limit=1").stdout


def test_a_key_is_found_however_it_is_spelt_and_through_partitions_and_renames(db, log):
    db.execute("""
        CREATE TABLE "Ev" (note text, at timestamptz, id uuid, tag char(4),
            PRIMARY KEY (id, tag, at)) PARTITION BY RANGE (at);
        CREATE TABLE old PARTITION OF "Ev" FOR VALUES FROM (MINVALUE) TO ('2025-01-01')
    """)
    watch(db)
    db.execute('CREATE TABLE new PARTITION OF "Ev" DEFAULT')
    uuid = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"
    Journaled(db.connect()).commit(f"""
        INSERT INTO "Ev" VALUES ('a', '2024-01-01Z', '{uuid}', 'x,"'),
            ('b', '2025-06-01Z', '{uuid}', 'x,"');
        UPDATE "Ev" SET note = note || '!'
    """)
    db.execute('ALTER TABLE "Ev" RENAME id TO uid; ALTER TABLE old RENAME TO older')
    for at, note in [("2024-01-01T02:00+02", "a"), ("2025-06-01", "b")]:
        found = log("Ev", f"uid={uuid}", 'tag=x,"', f"at={at}")
        assert [each["after"]["note"] for each in found] == [f"{note}!", note]
    assert len(log('public."Ev"', f"uid={uuid}")) == 4


def test_a_row_is_found_by_its_old_and_new_key_with_no_key_and_once_its_table_is_gone(db, log):
    db.execute("CREATE TABLE keyless (a int, b text); INSERT INTO keyless VALUES (1, ''), (2, '1')")
    watch(db)
    agent = Journaled(db.connect())
    agent.commit("INSERT INTO t VALUES (7), (17); UPDATE keyless SET b = NULL")
    agent.commit("UPDATE t SET id = 8 WHERE id = 7")
    assert images(log("t", "id=07")) == [({"id": "7"}, {"id": "8"}), (None, {"id": "7"})]
    assert len(log("t", "id=8")) == 1
    assert images(log("keyless", "a=1")) == [({"a": "1", "b": ""}, {"a": "1", "b": None})]
    db.execute("DROP TABLE t")
    assert len(log("t", "id=7")) == 2


def test_nobody_is_shown_or_can_search_for_a_value_that_they_cannot_read(db, agent, cli, log):
    reader = db.create_role()
    agent.commit(
        "UPDATE customers SET name = 'A', email = 'secret' WHERE id = 1; DELETE FROM orders"
    )
    assert "may not read the journal" in cli("journal", "log", "--table=t", user=reader).stderr
    add_approver(db, reader)
    db.execute(
        f"GRANT SELECT (id, name) ON customers TO {reader}; GRANT SELECT ON orders TO {reader}"
    )
    db.execute("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    (found,) = log("customers", "id=1", user=reader)
    assert (found["after"], found["changed"]) == ({"id": "1", "name": "A"}, ["name"])
    assert images(log("orders", user=reader)) == [({}, None)] * 6
    assert (
        "no row security" in cli("journal", "log", "--table=orders", "--key=1", user=reader).stderr
    )
    guess = """SELECT * FROM pgguard.journal_log(
        ARRAY['orders'::regclass::oid], '{}', '{"id": "1"}', NULL, NULL, NULL, 9, 200)"""
    assert db.connect(reader).execute(guess).fetchall() == []
    assert len(db.rows(guess)) == 1


def test_a_rows_history_returns_with_its_restored_table(db, guard, cli, log):
    approver = db.create_role("IN ROLE agent")
    watch(db)
    add_approver(db, approver)
    agent = Proxied(guard(journal=True).connect())
    agent.commit("INSERT INTO t VALUES (7)")
    dropped = agent.commit("DROP TABLE t")
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t OWNER TO {approver}")
    assert images(log("t", user=approver)) == [(None, {})]
    db.execute("DROP TABLE t")
    assert cli("restore", dropped["id"], "--yes", user=approver).exit_code == 0
    agent.commit("DELETE FROM t")
    assert [each["action"] for each in log("t", "id=7", user=approver)] == ["delete", "insert"]


def test_images_from_before_a_column_was_dropped_are_not_misread(db, guard, agent, log):
    db.execute("ALTER TABLE customers OWNER TO agent")
    Proxied(guard(journal=True).connect()).commit(
        "UPDATE customers SET name = 'secret' WHERE id = 1", "ALTER TABLE customers DROP name"
    )
    assert images(log("customers", "id=1")) == [({}, {})]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--table=nothing"], "there is no table nothing"),
        (["--table=t"], "Name one of: other.t, public.t"),
        (["--table=customers", "--key=name=Ann"], "by the primary key: id"),
        (["--table=customers", "--key=id=x'"], "id: invalid input syntax for type integer"),
        (["--table=customers", "--key=id=1", "--key=id=2"], "each column of the key once"),
    ],
)
def test_bad_input_is_named(db, agent, cli, flags, message):
    db.execute("CREATE SCHEMA other; CREATE TABLE other.t ()")
    result = cli("journal", "log", *flags)
    assert (result.exit_code, message in result.stderr) == (1, True), result.stderr


def test_history_outlasts_an_upgrade_and_a_restore_from_a_dump(db, guard, cli, log):
    release.LAST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    release.LAST.pgguard("journal", "watch", "accounts", "--dsn", db.admin_dsn)
    work = "UPDATE accounts SET balance = balance + 1"
    Proxied(guard(env=release.LAST.env(), journal=True).connect()).commit(work)
    assert cli("ledger", "install").stderr == ""
    Journaled(db.connect()).commit(work)
    assert [each["after"]["balance"] for each in log("accounts", "id=1")] == ["502", "501"]
    dumped = run(program("pg_dump"), "--clean", db.admin_dsn).stdout
    assert psql(db.admin_dsn, input=dumped).stderr == ""
    assert [each["after"]["balance"] for each in log("accounts", "id=1")] == ["502", "501"]
