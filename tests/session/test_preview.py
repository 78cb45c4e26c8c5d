"""A preview says what a commit would do, and keeps nothing."""

import json

import pytest
from session.common import (
    CONSERVED,
    CREDIT,
    DEBIT,
    ORPHAN,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    keyed,
    refused,
    transact,
)

from support.journal import watch
from support.wire import Sync, X, dial

PREVIEW = "SHOW pgguard.preview"
CASCADE = "DELETE FROM customers WHERE id = 1"
COUNTS = "This would delete 1 row in public.customers and 1,250 in public.sales."
PROFILES = {
    "plain": {},
    "journal": {"journal": True},
    "cap": {"max_rows_changed": 5000},
    "all": {"journal": True, "duplicate_window": "1h", "check": [CONSERVED]},
}
under_any_profile = pytest.mark.parametrize("keys", PROFILES.values(), ids=PROFILES)


@pytest.fixture(autouse=True)
def shop(db):
    db.execute("""
        CREATE TABLE customers (id int PRIMARY KEY, name text, card text);
        CREATE TABLE sales (id serial PRIMARY KEY, who int REFERENCES customers ON DELETE CASCADE);
        INSERT INTO customers VALUES (1, 'Ann', '4111'), (2, 'Bo', '4222');
        INSERT INTO sales (who) SELECT 1 FROM generate_series(1, 1250)
    """)
    watch(db)


def is_untouched(db):
    kept = (
        "SELECT (SELECT count(*) FROM sales), (SELECT count(*) FROM pgguard.journal_transactions)"
    )
    return (db.rows(kept), db.balances(), db.ids()) == ([(1250, 0)], UNTOUCHED, [])


def previewed(client, *statements):
    error = refused(transact(client, *statements, PREVIEW), "preview")
    return error.message, json.loads(error.detail or "null")


@under_any_profile
def test_a_preview_counts_a_cascade_and_dooms_the_transaction(db, guard, connect, keys):
    client = connect(guard(**keys))
    *_, reply = attempt(client, "BEGIN", "SAVEPOINT s", CASCADE, PREVIEW)
    error = refused(reply, "preview", "E")
    assert COUNTS in error.message.replace("at most ", "")
    assert ("cannot count cascades exactly" in error.message) == (not keys)
    detail = json.loads(error.detail)
    assert (detail["rows_changed"], detail["exact"]) == (1251, "journal" in keys)
    for sql in ("ROLLBACK TO s", DEBIT):
        refused(client.sql(sql), "transaction_failed")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert is_untouched(db)
    transact(client, CASCADE).ok()
    assert db.rows("TABLE sales") == []


@under_any_profile
def test_nothing_around_a_preview_commits(db, guard, keys):
    client = dial(guard(autocommit_writes="allow", **keys))
    for program in (
        [CASCADE, PREVIEW],
        [CASCADE, PREVIEW, insert(1)],
        ["BEGIN", CASCADE, PREVIEW, "COMMIT", insert(1)],
        [keyed(CASCADE), PREVIEW, "COMMIT"],
    ):
        for reply in (client.sql("; ".join(program)), client.run(*map(X, program), Sync)):
            message = refused(reply, "preview", "I").message
            assert (COUNTS if keys else "This would delete at most") in message
            assert is_untouched(db)


def test_a_preview_names_columns_and_no_values(db, guard):
    work = ["UPDATE customers SET card = card || '7', name = name", insert(1), "TRUNCATE orders"]
    message, detail = previewed(dial(guard(journal=True)), *work)
    assert "update 2 rows in public.customers (card); insert 1 row in public.t; " in message
    assert "TRUNCATE orders" in message
    assert "could not be undone" not in message  # the truncated rows are kept
    assert detail["tables"][0]["columns"] == ["card"]
    assert "4111" not in f"{message}{detail}"


def test_a_preview_says_what_a_commit_would_meet(db, guard, connect):
    client = connect(guard(**PROFILES["all"], max_rows_changed=100))
    message, detail = previewed(client, DEBIT, CREDIT)
    assert "(balance). Its checks pass. " in message
    assert (detail["refused"], detail["undoable"]) == (None, True)
    assert is_untouched(db)
    transact(client, DEBIT, CREDIT).ok()
    for work, rule in (
        ([DEBIT], "check_failed"),
        ([CASCADE], "too_many_rows"),
        ([DEBIT, CREDIT], "already_applied"),
    ):
        message, detail = previewed(client, *work)
        assert f"A commit would be refused [{rule}]" in message
        assert "To go ahead" not in message
        assert detail["refused"] == rule
        assert detail["tables"]
        assert client.show("receipt")["outcome"] == "rolled_back"


@under_any_profile
def test_a_preview_meets_deferred_constraints(db, deferred, guard, keys):
    failed(transact(dial(guard(**keys)), ORPHAN, PREVIEW), "23503")


@under_any_profile
def test_with_nothing_to_show_it_lists_recent_commits(db, guard, connect, keys):
    client = connect(guard(**keys))
    transact(client, insert(1)).ok()
    for before in ([], ["BEGIN"], ["BEGIN", READ], ["BEGIN", insert(2), "SELECT 1 / 0"]):
        message = refused(attempt(client, *before, PREVIEW)[-1], "preview").message
        assert "There is no uncommitted write to show" in message
        assert "Still committed from earlier: INSERT t (1 row" in message
        client.sql("ROLLBACK").ok()
    assert db.ids() == [1]


def test_a_preview_spends_no_retry_budget(db, guard, connect):
    client = connect(guard(retry_attempts=1, check=[CONSERVED]))
    for _ in range(2):
        previewed(client, DEBIT)
        attempt(client, "BEGIN", DEBIT, PREVIEW, "COMMIT")
    transact(client, DEBIT, CREDIT).ok()


def test_in_observe_mode_it_fails_as_on_postgres(db, guard, connect):
    client = connect(guard(mode="observe", journal=True))
    *_, reply, commit = attempt(client, "BEGIN", CASCADE, PREVIEW, "COMMIT")
    failed(reply, "42704")
    assert commit.tags == ["ROLLBACK"]
    failed(dial(guard(mode="observe")).sql(f"{CASCADE}; {PREVIEW}"), "42704")
    assert is_untouched(db)
