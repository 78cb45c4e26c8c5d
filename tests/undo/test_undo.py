"""`pgguard undo`, and the functions behind it."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgguard.schema import calls
from pgguard.undo import history, runner
from support import program, psql, run, wait_until
from support.journal import Journaled, Proxied, add_approver, changes_of, undo, watch


@pytest.fixture
def by_hand(agent, db):
    return Journaled(db.connect())


@pytest.fixture
def agent(agent, guard):
    return Proxied(guard(journal=True).connect())


def test_the_plan_changes_nothing_and_yes_restores_a_cascade(db, agent, shop, cli):
    before = shop()
    receipt = agent.commit(
        "DELETE FROM customers WHERE id = 1",
        "UPDATE customers SET name = 'x'",
        "INSERT INTO orders VALUES (9, 2, 1)",
    )["id"]
    after = shop()
    plan = cli("undo", receipt)
    assert (plan.exit_code, shop()) == (0, after)
    assert plan.stdout.splitlines()[1:] == [
        "  public.customers  restore 1 deleted row, revert 2 updated rows (name)",
        "  public.orders     restore 3 deleted rows, remove 1 inserted row",
        "This would undo 7 rows in 1 transaction, with no conflict. Nothing was changed: add --yes"
        " to do it.",
    ]
    done = json.loads(cli("undo", receipt, "--yes", "--json").stdout)
    assert (done["state"], done["receipt"]["by"], shop()) == ("undone", "postgres", before)
    again = cli("undo", receipt, "--yes")
    assert again.stdout == f"{receipt} was already undone, by {done['receipt']['id']}.\n"
    assert (again.exit_code, shop()) == (0, before)


def test_later_changes_to_other_columns_and_kept_ones_stay(db, agent, cli):
    receipt = agent.commit("UPDATE customers SET name = 'x', updated_at = 1 WHERE id = 1")["id"]
    db.execute("UPDATE customers SET email = 'new', updated_at = 2 WHERE id = 1")
    refused = cli("undo", receipt, "--yes")
    assert refused.exit_code == 1
    assert "public.customers (id = 1): updated_at changed again since" in refused.stdout
    assert "has a column update_at" in cli("undo", receipt, "--keep", "update_at").stderr
    assert "primary key" in cli("undo", receipt, "--keep", "id").stderr
    assert cli("undo", receipt, "--yes", "--keep", "customers.updated_at").exit_code == 0
    assert db.rows("SELECT * FROM customers WHERE id = 1") == [(1, "Ann", "new", 2)]


RENAME, REMOVE = "UPDATE customers SET name = 'x'", "DELETE FROM customers WHERE id = 3"
ADD = "INSERT INTO customers VALUES (4, 'Di')"


@pytest.mark.parametrize(
    ("work", "since", "kind", "words"),
    [
        (RENAME, REMOVE, "gone", "(id = 3): the updated row has been deleted"),
        (REMOVE, "INSERT INTO customers VALUES (3)", "key_taken", "(id = 3)"),
        (REMOVE, "INSERT INTO customers VALUES (4, '', 'c@x')", "key_taken", "(email)=(c@x)"),
        (ADD, "UPDATE customers SET name = 'D' WHERE id = 4", "changed", "name of the inserted"),
        (ADD, "INSERT INTO orders VALUES (9, 4)", "dependants", "delete 1 dependent row in"),
        (
            ADD,
            "CREATE TABLE notes (about int REFERENCES customers); INSERT INTO notes VALUES (4)",
            "dependants",
            'still referenced from table "notes"',
        ),
        (
            ADD,
            "ALTER TABLE customers ADD tier int DEFAULT 1; UPDATE customers SET tier = 2",
            "changed",
            "tier of the inserted",
        ),
        ("DELETE FROM orders", "DELETE FROM customers", "gone", "is not present"),
        (
            RENAME,
            "ALTER TABLE customers DROP name, ADD name text",
            "schema",
            "name has been dropped",
        ),
        (REMOVE, "ALTER TABLE customers ALTER name TYPE varchar(9)", "schema", "retyped from text"),
        (REMOVE, "ALTER TABLE customers ADD CHECK (id < 3)", "constraint", "check constraint"),
        ("DELETE FROM orders", "ALTER TABLE orders DROP CONSTRAINT orders_pkey", "schema", "key"),
        ("INSERT INTO t VALUES (1)", "DROP TABLE t; CREATE TABLE t (id int)", "schema", "is gone"),
    ],
)
def test_a_conflict_is_named_and_stops_everything(db, agent, shop, work, since, kind, words):
    receipt = agent.commit("UPDATE accounts SET balance = 7", work)
    db.execute(since)
    before = shop()
    result = undo(db, receipt["id"])
    assert (result.state, result.conflicts[0].kind) == ("conflict", kind)
    assert words in str(result.conflicts[0])
    assert (shop(), db.balances()) == (before, [7, 7])


def test_renames_and_columns_that_do_not_matter_are_no_conflict(db, agent):
    receipt = agent.commit(RENAME, "DELETE FROM orders WHERE id = 1", "INSERT INTO t VALUES (1)")
    db.execute("""
        ALTER TABLE customers RENAME TO people; ALTER TABLE people RENAME name TO called;
        ALTER TABLE people DROP updated_at; ALTER TABLE t ADD tier int DEFAULT 1;
        ALTER TABLE orders ADD paid boolean NOT NULL DEFAULT true
    """)
    assert undo(db, receipt["id"]).state == "undone"
    assert db.column("SELECT called FROM people ORDER BY id") == ["Ann", "Bo", "Cy"]
    assert (db.rows("SELECT * FROM orders WHERE id = 1"), db.ids()) == ([(1, 2, 10, True)], [])


@pytest.mark.parametrize(
    ("definition", "rows", "work"),
    [
        ("k numeric PRIMARY KEY", "(1.0)", "UPDATE a SET k = 1.00"),
        ("k int UNIQUE, v int", "(1, 1)", "UPDATE a SET v = 2"),
        ("k int UNIQUE, id int PRIMARY KEY", "(1, 1)", "UPDATE a SET id = 2"),
        (
            "k int PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY (START 5), late int DEFAULT 3",
            "(1)",
            "UPDATE a SET late = 4; DELETE FROM b; UPDATE a SET k = 2, n = DEFAULT",
        ),
    ],
)
def test_a_row_that_only_seems_replaced_keeps_its_dependants(db, guard, definition, rows, work):
    db.execute(f"""
        CREATE TABLE a ({definition}); INSERT INTO a VALUES {rows};
        CREATE TABLE b AS SELECT k FROM a;
        ALTER TABLE b ADD FOREIGN KEY (k) REFERENCES a (k) ON DELETE CASCADE
    """)
    watch(db)
    contents = "SELECT a::text FROM a UNION ALL SELECT b::text FROM b"
    before = db.rows(contents)
    result = undo(db, Proxied(guard(journal=True).connect()).commit(work)["id"])
    assert (result.conflicts, db.rows(contents)) == ([], before)


def test_since_undoes_a_roles_work_newest_first_and_no_one_elses(db, agent, cli):
    other = Journaled(db.connect(db.create_role("IN ROLE agent")))
    agent.commit("UPDATE customers SET name = 'early' WHERE id = 1")
    start = db.value("SELECT clock_timestamp()").isoformat()
    agent.commit("UPDATE customers SET name = 'one' WHERE id = 1")
    other.commit("UPDATE customers SET email = 'other' WHERE id = 1")
    undo(db, agent.commit("INSERT INTO t VALUES (1)")["id"])
    agent.commit("UPDATE customers SET name = 'two' WHERE id = 1")
    result = cli("undo", "--user", "agent", "--since", start, "--yes")
    assert "Undid 2 rows in 2 transactions" in result.stdout
    assert db.rows("SELECT name, email FROM customers WHERE id = 1") == [("early", "other")]


def test_since_refuses_a_range_with_work_that_cannot_be_undone(db, agent, cli):
    receipt = agent.commit("TRUNCATE t")
    agent.commit("INSERT INTO t VALUES (1)")
    result = cli("undo", "--user", "agent", "--since", "1h", "--yes")
    assert (result.exit_code, receipt["id"] in result.stderr, db.ids()) == (1, True, [1])


def test_an_undo_can_be_undone_and_a_retry_is_told_which_holds(db, by_hand):
    claim = "SELECT pgguard.claim_key('k', 'f', NULL, 'public', '{}')"
    receipt = by_hand.commit(
        claim, "INSERT INTO t VALUES (1)", """SELECT pgguard.seal('k', 'd', '{"a": 1}', NULL, 0)"""
    )
    for expected in ([], [1], []):
        receipt = undo(db, receipt["id"]).receipt
        assert db.ids() == expected
        for stored in db.column(
            "SELECT receipt FROM pgguard.markers"
            " UNION ALL SELECT receipt FROM pgguard.digest_markers"
        ):
            assert stored.pop("undone", {}).get("by") == (None if expected else "postgres")
            assert stored == {"a": 1}
        with pytest.raises(psycopg.Error) as retry:
            by_hand.execute(claim)
        assert ("undone" in retry.value.diag.message_detail) == (not expected)


def test_triggers_are_off_for_the_undo_alone(db, agent, cli):
    db.execute("""
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO public.t VALUES (OLD.id); RETURN NULL; END';
        CREATE TRIGGER note AFTER UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION note();
        CREATE TRIGGER idle AFTER UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION note();
        ALTER TABLE orders ENABLE ALWAYS TRIGGER note, DISABLE TRIGGER idle
    """)
    states = "SELECT tgname, tgenabled FROM pg_trigger ORDER BY oid"
    before = db.rows(states)
    receipt = agent.commit("UPDATE orders SET total = 0 WHERE id = 1")["id"]
    approver = db.create_role()
    add_approver(db, approver)
    assert "note on public.orders" in cli("undo", receipt, "--yes", user=approver).stdout
    assert (db.ids(), db.rows(states)) == ([], before)


def test_no_superuser_is_needed(db, cli):
    owner = db.create_role("IN ROLE agent")
    db.execute(f"CREATE SCHEMA pgguard AUTHORIZATION {owner}")
    db.connect().execute("""
        CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO public.t VALUES (NEW.id); RETURN NULL; END';
        CREATE TRIGGER note AFTER INSERT OR DELETE ON p FOR EACH ROW EXECUTE FUNCTION note()
    """)
    assert cli("ledger", "install", user=owner).exit_code == 0
    assert cli("journal", "watch", "t", "p", user="agent").exit_code == 0
    receipt = Journaled(db.connect()).commit("INSERT INTO p VALUES (1)")
    result = cli("undo", receipt["id"], "--yes", user=owner)
    assert (result.stderr, db.ids(), db.rows("TABLE p")) == ("", [], [])


def test_bad_input_names_its_cause_and_changes_nothing(db, agent, cli):
    receipt = agent.commit("DELETE FROM orders")["id"]
    for result, code, words in [
        (cli("undo", "nonsense", "--yes"), 1, "has no receipt nonsense"),
        (cli("undo", receipt, "--yes", user="agent"), 1, "pgguard approvers add"),
        (cli("undo", "--user", "agnet", "--since", "1h"), 1, "there is no role agnet"),
        (cli("undo"), 2, "either a RECEIPT_ID"),
        (cli("undo", "--since", "1h"), 2, "--user and --since"),
        (cli("undo", "--user", "agent", "--since", "lunch"), 2, "neither a time"),
    ]:
        assert (result.exit_code, words in result.stderr) == (code, True), result.stderr
    assert json.loads(cli("undo", "nonsense", "--json").stdout)["error"]["kind"] == "unknown"
    assert db.rows("TABLE orders") == []


def test_work_that_was_not_sealed_as_it_committed_is_refused(db, by_hand, cli):
    counts = json.dumps([[db.value("SELECT 't'::regclass::oid"), [1, 0, 0], False]])
    by_hand.begin("INSERT INTO t VALUES (1)")
    by_hand.call(calls.SEAL, None, None, '{"id": "early"}', counts, 1, None)
    by_hand.execute("DELETE FROM orders; COMMIT")
    assert "was sealed with" in cli("undo", "early", "--yes").stderr
    db.execute(
        "UPDATE pgguard.journal_transactions SET receipt = NULL"
    )  # as format 2 could leave it
    assert "never sealed" in cli("undo", "early", "--yes").stderr
    assert db.ids() == [1]


def test_a_receipt_id_that_two_transactions_claim_is_not_guessed_at(db, by_hand, cli):
    receipt = by_hand.commit("INSERT INTO t VALUES (1)")["id"]
    by_hand.begin().receipt_id = receipt
    by_hand.commit("INSERT INTO t VALUES (2)")
    assert "several transactions" in cli("undo", receipt, "--yes").stderr
    assert cli("undo", history.recent(db.connect("postgres"))[0].id, "--yes").exit_code == 0
    assert db.ids() == [1]


@pytest.mark.parametrize(
    ("meanwhile", "state"),
    [("UPDATE customers SET email = id", "undone"), ("UPDATE customers SET name = id", "conflict")],
)
def test_rows_are_checked_after_they_are_locked(db, agent, meanwhile, state):
    receipt = agent.commit(RENAME)
    other = db.connect()
    other.execute(f"BEGIN; {meanwhile}")
    with ThreadPoolExecutor() as threads:
        undos = [threads.submit(undo, db, receipt["id"]) for _ in range(2)]
        wait_until(lambda: db.blocked() == 2, "both undos to wait")
        other.execute("COMMIT")
    second = "nothing_to_undo" if state == "undone" else state
    assert sorted(each.result().state for each in undos) == [second, state]
    expected = ("Ann", "1") if state == "undone" else ("1", "a@x")
    assert db.rows("SELECT name, email FROM customers WHERE id = 1") == [expected]


def test_size_alone_is_no_bar(agent):
    assert agent.commit("INSERT INTO t SELECT generate_series(0, 100000)")["undoable"]


def test_large_work_shows_progress(db, agent, cli):
    receipt = agent.commit("INSERT INTO t SELECT generate_series(1, 6000)")["id"]
    connection, seen = db.connect("postgres"), []
    runner.plan(connection, [history.find(connection, receipt)], report=seen.append)
    assert [each.stage for each in seen if each.rows == 6000] == ["reading", "checking", "writing"]
    assert "writing 6,000 rows" in cli("undo", receipt, "--yes").stderr
    assert db.ids() == []


def test_recent_work_is_listed_by_role_and_table_a_page_at_a_time(db, agent):
    ids = [agent.commit(f"INSERT INTO t VALUES ({n})")["id"] for n in range(3)]
    last = Journaled(db.connect("postgres")).commit("DELETE FROM orders WHERE id = 1")["id"]
    connection = db.connect("postgres")
    page = history.recent(connection, role="agent", limit=2)
    page += history.recent(connection, role="agent", older_than=page[-1].id)
    assert [work.receipt_id for work in page] == ids[::-1]
    (work,) = history.recent(connection, table="orders")
    assert (work.receipt_id, work.tables[0].deleted) == (last, 1)
    (shown,) = changes_of(connection, work)
    assert shown.before == {"id": "1", "customer": "2", "total": "10"}


def test_work_stays_undoable_after_a_dump_and_restore(db, agent, shop, new_db):
    db.execute("ALTER TABLE customers DROP email")  # so that the copy numbers its columns anew
    before = shop()
    receipt = agent.commit(
        "DELETE FROM customers WHERE id = 1; UPDATE customers SET updated_at = 1"
    )
    copy = new_db()
    dump = run(program("pg_dump"), "--clean", "--if-exists", db.admin_dsn).stdout
    restored = psql(copy.admin_dsn, "-v", "ON_ERROR_STOP=1", input=dump)
    assert restored.returncode == 0, restored.stderr
    later = Journaled(copy.connect()).commit("DELETE FROM customers")
    assert undo(copy, receipt["id"], later["id"]).state == "undone"
    assert [copy.rows(f"TABLE {name} ORDER BY id") for name in ("customers", "orders")] == before


@pytest.mark.parametrize("protocol", ["simple", "prepared"])
def test_pgbenchs_concurrent_work_can_all_be_undone(db, guard, protocol):
    assert run(program("pgbench"), "--initialize", "--init-steps=dtp", db.dsn).returncode == 0
    db.execute("""
        INSERT INTO pgbench_branches VALUES (1, 0);
        INSERT INTO pgbench_tellers SELECT generate_series(1, 10), 1, 0
    """)
    watch(db)
    flags = ["--no-vacuum", "--client=4", "--transactions=5", f"--protocol={protocol}"]
    assert "20/20" in run(program("pgbench"), *flags, guard(journal=True).dsn).stdout
    undo(db, *db.column("SELECT receipt_id FROM pgguard.journal_transactions"))
    assert db.rows("TABLE pgbench_history") == []
    assert db.column("SELECT DISTINCT tbalance FROM pgbench_tellers") == [0]
    assert db.column("SELECT bbalance FROM pgbench_branches") == [0]
