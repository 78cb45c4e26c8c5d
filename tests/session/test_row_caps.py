"""max_rows_changed and max_rows_returned."""

import pytest
from session.common import DEBIT, READ, UNTOUCHED, attempt, insert, refused, transact

from support.wire import Bind, Execute, Parse, Q, Sync, X, dial


def fill(first, last):
    return f"INSERT INTO t SELECT generate_series({first}, {last})"


def series(count):
    return f"SELECT generate_series(1, {count})"


def test_a_cascade_counts_and_the_receipt_shows_both_numbers(db, guard, connect):
    db.execute(f"""
        {insert(1)};
        CREATE TABLE child (parent int REFERENCES t ON DELETE CASCADE);
        INSERT INTO child SELECT 1 FROM generate_series(1, 300)
    """)
    client = connect(guard(max_rows_changed=100))
    error = refused(transact(client, "DELETE FROM t WHERE id = 1"), "too_many_rows")
    assert "301" in error.message
    assert (db.ids(), db.value("SELECT count(*) FROM child")) == ([1], 300)
    receipt = client.show("receipt")
    assert (receipt["outcome"], receipt["writes"][0]["rows"]) == ("rolled_back", 1)
    assert receipt["rows_changed"] == 301


def test_the_cap_is_on_each_transaction_as_a_whole(db, guard, connect):
    client = connect(guard(max_rows_changed=4))
    transact(client, fill(1, 2), fill(3, 4)).ok()
    transact(client, fill(5, 8)).ok()
    refused(transact(client, fill(9, 11), fill(12, 13)), "too_many_rows")
    assert db.ids() == list(range(1, 9))


def test_the_cap_covers_autocommit_writes(db, guard, connect):
    client = connect(guard(max_rows_changed=2, autocommit_writes="allow"))
    refused(client.sql(fill(1, 3)), "too_many_rows", "I")
    refused(client.sql(f"WITH w AS ({fill(1, 3)}) SELECT 1"), "too_many_rows", "I")
    client.sql(fill(1, 2)).ok()
    assert db.ids() == [1, 2]


def test_truncate_exceeds_any_cap_wherever_it_hides(db, guard, connect):
    db.execute("CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'TRUNCATE orders'")
    client = connect(guard(max_rows_changed=1000))
    for sql in "TRUNCATE orders", "SELECT wipe()", "DO $$ BEGIN TRUNCATE orders; END $$":
        assert transact(client, sql).rule == "too_many_rows", sql
    assert db.value(READ) == 3


def test_work_undone_by_rollback_to_does_not_count(db, guard, connect):
    client = connect(guard(max_rows_changed=3))
    transact(client, "SAVEPOINT s", fill(1, 3), "ROLLBACK TO s", fill(4, 6)).ok()
    attempt(client, "BEGIN", "SAVEPOINT s", fill(1, 4))
    client.each("ROLLBACK TO s", fill(1, 3), "COMMIT")
    assert db.ids() == [1, 2, 3, 4, 5, 6]


def test_the_ledgers_own_rows_do_not_count(db, guard, ledger):
    client = dial(guard(max_rows_changed=1, duplicate_window="1m"))
    transact(client, "SET LOCAL pgguard.key = 'k'", insert(1)).ok()
    assert (db.ids(), client.show("receipt")["rows_changed"]) == ([1], 1)


def test_a_cap_fails_closed_when_the_server_keeps_no_counts(db, guard):
    db.execute(f"ALTER DATABASE {db.name} SET track_counts = off")
    reply = transact(dial(guard(max_rows_changed=1)), f"DO $$ BEGIN {fill(1, 3)}; END $$")
    assert "track_counts" in reply.message
    assert db.ids() == []


def test_a_result_past_the_cap_is_an_error_and_never_a_shorter_result(guard, connect):
    client = connect(guard(max_rows_returned=5))
    assert len(client.sql(series(5), series(5)).ok().rows) == 10
    for sql in series(6), series(10**9), f"COPY ({series(6)}) TO STDOUT":
        reply = client.sql(sql)
        refused(reply, "too_many_rows", "I")
        assert (reply.tags, len(reply.rows) <= 5) == ([], True)
        assert client.sql(READ).value == "3"


@pytest.mark.parametrize(
    "request_",
    [
        ["BEGIN", "UPDATE accounts SET balance = 1 RETURNING *", "COMMIT"],
        ["UPDATE accounts SET balance = 1 RETURNING *"],
        [DEBIT, series(2)],
        [series(2), DEBIT],
        [series(2), "BEGIN", DEBIT, "COMMIT"],
    ],
    ids=["explicit", "implicit", "read last", "read first", "read before begin"],
)
def test_nothing_commits_from_a_request_that_passes_the_cap(db, guard, connect, request_):
    client = connect(guard(max_rows_returned=1, autocommit_writes="single"))
    refused(client.sql(*request_), "too_many_rows", "I")
    assert db.balances() == UNTOUCHED


def test_a_pipelined_commit_waits_for_the_rows(db, guard):
    reply = dial(guard(max_rows_returned=1)).run(*map(Q, ["BEGIN", DEBIT, series(2), "COMMIT"]))
    assert [error.rule for error in reply.errors] == ["too_many_rows", "nothing_committed"]
    assert db.balances() == UNTOUCHED


def test_a_portal_cannot_pass_the_cap_in_small_steps(guard):
    client = dial(guard(max_rows_returned=5))
    client.run(X("BEGIN"), Parse(series(100)), Bind(portal="p"), Sync).ok()
    assert client.run(Execute("p", 3), Sync).kinds == "DDDsZ"
    refused(client.run(Execute("p", 3), Sync), "too_many_rows", "E")
