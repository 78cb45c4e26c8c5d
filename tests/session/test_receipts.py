"""SHOW pgguard.receipt and SHOW pgguard.history say what the database did."""

import json
from datetime import datetime

import pytest
from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    DUPLICATE,
    ORPHAN,
    READ,
    attempt,
    failed,
    insert,
    transact,
)

from support import wait_until
from support.wire import Bind, Close, Describe, Execute, Flush, Parse, Q, Sync, X, dial

SHOW = "SHOW pgguard.receipt"


def writes(receipt):
    return [(write["kind"], write["tables"], write["rows"]) for write in receipt["writes"]]


def test_a_receipt_lists_each_write(guard, connect):
    client = connect(guard())
    transact(client, "INSERT INTO t VALUES (1), (2)", READ, DEBIT, "CREATE TABLE u ()").ok()
    transact(client, READ).ok()
    receipt = client.show("receipt")
    assert (receipt["outcome"], receipt["key"]) == ("committed", None)
    assert writes(receipt) == [
        ("write", ["t"], 2),
        ("write", ["accounts"], 1),
        ("ddl", ["u"], None),
    ]
    started, ended = (datetime.fromisoformat(receipt[end]) for end in ("started_at", "ended_at"))
    assert started <= ended
    assert receipt["other_session"] is False


def test_a_commit_inside_a_tools_transaction_is_committed(db, guard):
    client = dial(guard())
    client.run(Q("BEGIN"), Q(f"BEGIN; {insert(1)}; COMMIT"), Q("ROLLBACK")).ok()
    assert (client.show("receipt")["outcome"], db.ids()) == ("committed", [1])


def test_a_rollback_is_rolled_back(guard, connect):
    client = connect(guard())
    client.each("BEGIN", DEBIT, "ROLLBACK")
    assert client.show("receipt")["outcome"] == "rolled_back"


def test_a_tag_does_not_make_a_commit(db, guard, connect, deferred):
    client = connect(guard(autocommit_writes="single"))
    failed(client.sql(ORPHAN), "23503", "I")
    assert client.show("receipt")["outcome"] == "rolled_back"
    failed(transact(client, ORPHAN), "23503", "I")
    assert client.show("receipt")["outcome"] == "rolled_back"
    assert db.rows("TABLE child") == []


def test_an_open_transaction_is_not_called_committed(guard, connect):
    client = connect(guard(autocommit_writes="single"))
    reply = client.sql(insert(1), SHOW, "SELECT 1/0")
    assert '"committed"' not in str(reply.rows)
    client.each("BEGIN", DEBIT)
    reply = client.sql(SHOW)
    assert (json.loads(reply.value)["outcome"] != "committed", reply.status) == (True, "T")


def test_each_transaction_of_a_request_has_its_own_outcome(db, guard, connect):
    client = connect(guard())
    client.sql("BEGIN", insert(1), "COMMIT", "BEGIN", insert(2), "ROLLBACK", "BEGIN", DUPLICATE)
    client.each("ROLLBACK")
    outcomes = [entry["outcome"] for entry in client.show("history")["attempts"]]
    assert (outcomes, db.ids()) == (["committed", "rolled_back", "rolled_back"], [1])


def test_an_autocommit_write_before_begin_shares_that_transactions_fate(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    client.sql(insert(1), "BEGIN", insert(2), "ROLLBACK").ok()
    outcomes = {entry["outcome"] for entry in client.show("history")["attempts"]}
    assert (outcomes, db.ids()) == ({"rolled_back"}, [])


def test_a_receipt_leaves_out_work_undone_by_rollback_to(guard, connect):
    client = connect(guard())
    transact(client, insert(1), "SAVEPOINT s", DEBIT, "ROLLBACK TO s", insert(2)).ok()
    assert writes(client.show("receipt")) == [("write", ["t"], 1)] * 2


def test_a_receipt_can_be_asked_for_in_the_request_that_commits(guard, connect):
    reply = connect(guard()).sql("BEGIN", DEBIT, "COMMIT", SHOW, READ).ok()
    assert reply.tags == ["BEGIN", "UPDATE 1", "COMMIT", "SHOW", "SELECT 1"]
    assert json.loads(reply.rows[0][0])["outcome"] == "committed"


def test_a_new_connection_gets_the_agents_receipt_and_no_one_elses(db, guard, connect):
    proxy = guard()
    with connect(proxy, application_name="a") as client:
        transact(client, DEBIT).ok()
        expected = client.show("receipt") | {"other_session": True}
    assert connect(proxy, application_name="a").show("receipt") == expected
    for stranger in (
        connect(proxy, application_name="b"),
        connect(proxy, db.create_role(), application_name="a"),
        connect(proxy, application_name="a", source="127.0.0.2"),
    ):
        receipt, history = stranger.show("receipt"), stranger.show("history")
        assert (receipt["outcome"], history["attempts"]) == ("unknown", [])
        assert "unknown" in history["note"]


def test_a_client_that_vanishes_leaves_a_true_receipt(db, guard):
    proxy = guard()
    with dial(proxy) as client:
        client.each("BEGIN", DEBIT)
    wait_until(lambda: not db.sessions(), "the backend to end")
    assert dial(proxy).show("receipt")["outcome"] == "rolled_back"

    with dial(proxy) as client:
        client.each("BEGIN", insert(1))
        client.send(Q("COMMIT"))
    wait_until(lambda: len(db.sessions()) == 1, "the backend to end")
    truths = {"unknown", "committed" if db.ids() else "rolled_back"}
    assert dial(proxy).show("receipt")["outcome"] in truths


def test_history_holds_failures_and_refusals_without_their_values(guard, connect):
    client = connect(guard())
    attempt(client, "SELECT 'hush'::int", DEBIT)
    transact(client, DEBIT, CREDIT).ok()
    history = client.show("history")
    assert [
        (entry["result"], entry["rule"], entry["sqlstate"]) for entry in history["attempts"]
    ] == [
        ("failed", None, "22P02"),
        ("refused", "write_outside_transaction", "25P01"),
        ("succeeded", None, None),
    ]
    assert "hush" not in str(history)


def test_history_is_bounded_and_reads_do_not_push_out_a_commit(guard):
    client = dial(guard())
    transact(client, DEBIT).ok()
    client.run(Q("SELECT 1") * 1000).ok()
    attempts = client.show("history")["attempts"]
    assert len(attempts) < 500
    assert "committed" in [entry["outcome"] for entry in attempts if entry["receipt"]]


@pytest.mark.parametrize(
    ("policy", "unit"),
    [
        ({}, [DEBIT, BAD_READ]),
        ({}, ["SET LOCAL work_mem = '7MB'", DEBIT, BAD_READ]),
        ({"recovery": "off"}, [DEBIT, BAD_READ]),
        ({}, [DEBIT, "SAVEPOINT s", BAD_READ]),
    ],
    ids=["fenced", "fenced to reads", "failed", "failed under a savepoint"],
)
def test_show_works_after_a_failure_and_changes_nothing(guard, connect, policy, unit):
    client = connect(guard(**policy))
    attempt(client, "BEGIN", *unit)
    assert client.show("receipt")["outcome"] != "committed"
    assert "attempts" in client.show("history")
    assert client.sql(CREDIT).sqlstate == "25P02"


def test_a_fenced_session_sees_the_receipt_of_the_failed_work(guard, connect):
    client = connect(guard())
    transact(client, insert(1)).ok()
    attempt(client, "BEGIN", DEBIT, DUPLICATE)
    receipt = client.show("receipt")
    assert (receipt["outcome"], writes(receipt)[0]) == ("rolled_back", ("write", ["accounts"], 1))


def test_show_can_be_prepared_described_and_run_many_times(guard):
    client = dial(guard())
    client.send(Parse(SHOW, "s"), Describe("S", "s"), Flush)
    assert client.read_until("T").kinds == "1tT"
    again = Bind(statement="s") + Execute() + Sync
    assert json.loads(client.run(again).value)["outcome"] == "unknown"
    transact(client, DEBIT).ok()
    reply = client.run(X("SELECT 1"), again, Close("S", "s"), Sync)
    assert reply.kinds == "12DC2DCZ3Z"
    assert json.loads(reply.rows[1][0])["outcome"] == "committed"
    failed(client.run(again), "26000", "I")


def test_show_behind_an_error_in_its_batch_is_skipped(guard):
    assert dial(guard()).run(X(BAD_READ), X(SHOW), Sync).kinds == "EZ"
