"""Undoing part of some work, and the rest later. What a conflict says."""

import json

import pytest

from pgguard.undo import history
from support.journal import Journaled, undo, watch

RENAME = "UPDATE customers SET name = 'x', updated_at = 1"


def marks(db, receipt):
    work = history.find(db.connect("postgres"), receipt)
    return work.undone_by, work.partly_undone_by


def test_one_changed_row_is_skipped_and_can_be_undone_later(db, agent, cli):
    db.execute("INSERT INTO orders SELECT n, 1, n FROM generate_series(7, 194) AS n")
    before = db.rows("TABLE orders ORDER BY id")
    receipt = agent.commit("UPDATE orders SET total = 0")["id"]
    later = agent.commit("UPDATE orders SET total = 77 WHERE id = 50")["id"]
    lines = cli("undo", receipt, "--yes").stdout.splitlines()
    assert lines[-6:-3] == [
        f"1 conflict in {receipt}:",
        "  public.orders (id = 50): total changed again since",
        "    Now: total = 77",
    ]
    assert lines[-3].startswith(f"    Later work: {later}, by agent at 20")
    assert lines[-2] == (
        f"    Undo {later} first, or leave the column with --keep public.orders.total,"
        " or leave it with --skip-conflicts."
    )

    done = cli("undo", receipt, "--yes", "--skip-conflicts")
    assert "Undid 193 rows in 1 transaction, so the work is partly undone." in done.stdout
    assert (done.exit_code, "public.orders  1 row, in conflict" in done.stdout) == (0, True)
    assert set(db.rows("TABLE orders")) - set(before) == {(50, 1, 77)}
    undone_by, (first,) = marks(db, receipt)
    assert undone_by is None

    undo(db, later)
    rest = undo(db, receipt)
    assert (rest.state, rest.steps[0].tables[0].revert) == ("undone", 1)
    assert (db.rows("TABLE orders ORDER BY id"), marks(db, receipt)[1]) == (before, [])
    redo = undo(db, first).receipt["id"]
    assert marks(db, receipt) == (None, [rest.receipt["id"]])
    undo(db, redo)
    assert marks(db, receipt) == (rest.receipt["id"], [])


def test_an_undo_that_would_change_nothing_says_so_and_marks_nothing(db, agent, cli):
    receipt = agent.commit("UPDATE customers SET name = 'x' WHERE id = 1")["id"]
    db.execute("UPDATE customers SET name = 'y' WHERE id = 1")
    for option in (["--keep", "name"], ["--skip-conflicts"]):
        result = cli("undo", receipt, "--yes", *option)
        assert (result.exit_code, "There is nothing to do" in result.stdout) == (0, True)
    assert marks(db, receipt) == (None, [])
    assert db.value("SELECT count(*) FROM pgguard.journal_transactions") == 1
    db.execute("UPDATE customers SET name = 'x' WHERE id = 1")
    assert undo(db, receipt).state == "undone"


def test_what_table_and_keep_leave_is_listed_and_undone_later(db, agent, shop, cli):
    before = shop()
    receipt = agent.commit(RENAME, "DELETE FROM orders WHERE id < 3")["id"]
    assert "changed no table order." in cli("undo", receipt, "--table", "order").stderr
    options = ["--table", "public.cust*", "--keep", "updated_at", "--yes", "--json"]
    result = json.loads(cli("undo", receipt, *options).stdout)
    assert result["state"] == "partly_undone"
    assert [[*each.values()][1:] for each in result["left"]] == [
        ["public.customers", "keep", 3, ["updated_at"]],
        ["public.orders", "table", 2, []],
    ]
    assert db.rows("SELECT name, updated_at FROM customers WHERE id = 1") == [("Ann", 1)]
    assert undo(db, receipt, keep=["updated_at"]).state == "partly_undone"
    assert (undo(db, receipt).state, shop()) == ("undone", before)
    assert undo(db, receipt).already_undone


def test_until_leaves_later_work_even_if_that_cannot_be_undone(db, agent, cli):
    agent.commit("INSERT INTO t VALUES (1)")
    end = db.value("SELECT clock_timestamp()").isoformat()
    db.execute("CREATE TABLE unwatched (id int)")
    later = agent.commit("INSERT INTO t VALUES (2); INSERT INTO unwatched VALUES (1)")["id"]
    since = ["undo", "--user", "agent", "--since", "1h", "--yes"]
    assert f"{later}  public.t  1 row, after --until" in cli(*since, "--until", end).stdout
    assert db.ids() == [2]
    assert "earlier than --since" in cli(*since, "--until", "2h").stderr
    assert "needs --user and --since" in cli("undo", later, "--until", "1h").stderr


@pytest.mark.parametrize(
    ("work", "since", "kind", "key"),
    [
        ("DELETE FROM customers", "INSERT INTO customers VALUES (9, '', 'c@x')", "key_taken", 3),
        ("DELETE FROM orders WHERE id < 3", "DELETE FROM customers WHERE id = 1", "gone", 2),
        (
            "INSERT INTO customers VALUES (4), (5)",
            "INSERT INTO orders VALUES (9, 5)",
            "dependants",
            5,
        ),
    ],
)
def test_a_constraints_conflict_names_the_row_and_the_later_work(
    db, agent, shop, work, since, kind, key
):
    before = shop()
    receipt, later = agent.commit(work)["id"], agent.commit(since)["id"]
    (conflict,) = undo(db, receipt).conflicts
    assert (conflict.kind, conflict.key) == (kind, {"id": str(key)})
    assert (conflict.later.receipt_id, conflict.later.role) == (later, "agent")
    assert undo(db, receipt, skip_conflicts=True).state == "partly_undone"
    assert ([undo(db, each).state for each in (later, receipt)], shop()) == (["undone"] * 2, before)


def test_children_are_not_restored_to_a_stranger_that_has_their_parents_key(db, agent):
    receipt = agent.commit("DELETE FROM customers")["id"]
    db.execute("INSERT INTO customers VALUES (1, 'Stranger')")
    result = undo(db, receipt, skip_conflicts=True)
    assert [(each.reason, each.rows) for each in result.left] == [("conflict", 1), ("linked", 3)]
    assert db.column("SELECT DISTINCT customer FROM orders") == [2]


@pytest.mark.parametrize(
    "table",
    [
        "a (id int PRIMARY KEY, v int)",
        "a (id int, v int)",
        "a (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);"
        "CREATE TABLE a1 PARTITION OF a FOR VALUES FROM (0) TO (10);"
        "CREATE TABLE a2 PARTITION OF a DEFAULT",
    ],
)
def test_a_row_that_moved_is_neither_doubled_nor_lost(db, table):
    db.execute(f"CREATE TABLE {table}; INSERT INTO a VALUES (1, 0), (2, 0), (3, 0)")
    watch(db)
    receipt = Journaled(db.connect()).commit("UPDATE a SET id = id + 10")["id"]
    db.execute("UPDATE a SET v = 1 WHERE id = 12")
    assert undo(db, receipt, skip_conflicts=True).state == "partly_undone"
    assert db.rows("TABLE a ORDER BY id") == [(1, 0), (3, 0), (12, 1)]
