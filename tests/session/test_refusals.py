"""Where a refusal appears, and what it takes down with it."""

import pytest
from session.common import (
    CREDIT,
    DEBIT,
    MODES,
    MOVED,
    READ,
    UNBOUNDED,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    refused,
    wait_for_rollback,
)

from support.wire import Q, Sync, X, dial

RECOVERIES = ["rollback", "savepoint", "off"]


def test_a_refusal_says_what_happened_what_is_true_and_what_to_send(db, guard, connect):
    client = connect(guard())
    error = refused(client.sql(DEBIT), "write_outside_transaction", "I")
    assert error.message.count(". ") >= 2
    assert "BEGIN" in error.message
    assert "COMMIT" in error.message
    assert db.balances() == UNTOUCHED
    client.each("BEGIN", DEBIT, CREDIT, "COMMIT")
    assert db.balances() == MOVED


def test_a_query_refused_on_its_text_runs_none_of_its_statements(db, guard):
    client = dial(guard(require_where=True))
    reply = client.run(Q(f"BEGIN; SELECT nextval('credits_id_seq'); COMMIT; {UNBOUNDED}"))
    assert (reply.kinds, reply.status) == ("EZ", "I")
    assert db.value("SELECT is_called FROM credits_id_seq") is False


@pytest.mark.parametrize("mode", ["refuse", "single"])
def test_a_commit_between_two_writes_is_refused_before_anything_runs(db, guard, mode):
    reply = dial(guard(autocommit_writes=mode)).run(Q(f"{insert(1)}; COMMIT; {insert(1)}"))
    refused(reply, "multi_statement_write", "I")
    assert (reply.tags, db.ids()) == ([], [])


@pytest.mark.parametrize("mode", ["single", "allow"])
@pytest.mark.parametrize(
    ("bad", "rule"), [(UNBOUNDED, "missing_where"), ("SELEC 1", "unparsable")], ids=["rule", "typo"]
)
def test_a_refused_query_that_would_have_opened_a_transaction_fences(db, guard, mode, bad, rule):
    client = dial(guard(autocommit_writes=mode, require_where=True))
    refused(client.run(Q(f"BEGIN; {DEBIT}; {bad}")), rule, "E")
    refused(client.run(Q(CREDIT)), "transaction_failed")
    refused(client.run(Q("COMMIT")), "nothing_committed", "I")
    assert db.balances() == UNTOUCHED


def test_a_refused_query_that_holds_its_whole_transaction_leaves_the_session_free(db, guard):
    client = dial(guard(require_where=True))
    refused(client.run(Q(f"BEGIN; {DEBIT}; {UNBOUNDED}; COMMIT")), "missing_where", "I")
    client.run(Q(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT")).ok()
    assert db.balances() == MOVED


@pytest.mark.parametrize("recovery", RECOVERIES)
def test_a_refusal_dooms_the_open_transaction(db, guard, connect, recovery):
    client = connect(guard(require_where=True, recovery=recovery))
    client.each("BEGIN", DEBIT)
    refused(client.sql(UNBOUNDED), "missing_where", "E")
    assert client.sql(CREDIT).sqlstate == "25P02"
    reply = client.sql("COMMIT")
    assert (reply.status, "COMMIT" in reply.tags) == ("I", False)
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize("recovery", RECOVERIES)
def test_rollback_to_cannot_revive_a_refused_transaction(db, guard, connect, recovery):
    client = connect(guard(require_where=True, recovery=recovery))
    client.each("BEGIN", DEBIT, "SAVEPOINT s")
    refused(client.sql(UNBOUNDED), "missing_where", "E")
    refused(client.sql("ROLLBACK TO s"), "transaction_failed")
    assert "COMMIT" not in client.sql("COMMIT").tags
    assert db.balances() == UNTOUCHED


def test_rollback_to_sent_along_with_the_refused_statement_revives_nothing(db, guard, connect):
    client = connect(guard(require_where=True))
    unit = ["BEGIN", DEBIT, "SAVEPOINT s", UNBOUNDED, "ROLLBACK TO s", "COMMIT"]
    replies = client.run(*map(client.request, unit)).split()
    assert [reply.rule for reply in replies[3:]] == [
        "missing_where",
        "transaction_failed",
        "nothing_committed",
    ]
    assert db.balances() == UNTOUCHED


def test_a_refusal_frees_the_locks_even_under_a_savepoint(db, guard):
    client = dial(guard(require_where=True, savepoint_grace="1h"))
    attempt(client, "BEGIN", DEBIT, "SAVEPOINT s", UNBOUNDED)
    wait_for_rollback(db)
    assert db.column("SELECT balance FROM accounts ORDER BY id FOR UPDATE NOWAIT") == UNTOUCHED


@pytest.mark.parametrize("recovery", RECOVERIES)
def test_a_refused_commit_rolls_back_and_reports_idle(db, guard, connect, recovery):
    client = connect(guard(max_rows_changed=1, recovery=recovery))
    client.each("BEGIN", "DO $$ BEGIN INSERT INTO t VALUES (1), (2); END $$")
    refused(client.sql("COMMIT"), "too_many_rows", "I")
    assert (db.ids(), db.sessions()) == ([], ["idle"])
    client.each("BEGIN", insert(1), "COMMIT")
    assert db.ids() == [1]


def test_a_refusal_stands_in_its_place_in_a_pipeline(guard):
    groups = [X(sql) + Sync for sql in ["SELECT 1", "SELECT 2", DEBIT, "SELECT 4", "SELECT 5"]]
    replies = dial(guard()).run(*groups).split()
    assert [reply.rows for reply in replies] == [[("1",)], [("2",)], [], [("4",)], [("5",)]]
    assert [reply.rule for reply in replies] == [
        None,
        None,
        "write_outside_transaction",
        None,
        None,
    ]
    assert [reply.status for reply in replies] == ["I"] * 5


def test_a_refusal_dooms_its_batch_and_skips_to_the_sync(db, guard):
    client = dial(guard(autocommit_writes="single"))
    reply = client.run(X(insert(1)), X(insert(2)), X("SELECT 3"), Sync)
    refused(reply, "multi_statement_write", "I")
    assert (reply.kinds[:3], reply.kinds[-2:], reply.rows) == ("12C", "EZ", [])
    assert db.ids() == []
    assert client.sql(READ).value == "3"


def test_a_write_does_not_trust_a_begin_that_was_skipped(db, guard):
    reply = dial(guard()).run(X("SELECT 1/0"), X("BEGIN"), X(DEBIT), Sync, X(CREDIT), Sync)
    first, second = reply.split()
    failed(first, "22012")
    assert second.rule in ("write_outside_transaction", "transaction_failed")
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize("mode", MODES)
def test_a_pipelined_unit_does_not_outlive_its_failure(db, guard, connect, mode):
    client = connect(guard(autocommit_writes=mode))
    unit = ["BEGIN", DEBIT, "SELECT 1/0", CREDIT, "COMMIT", READ]
    replies = client.run(*map(client.request, unit)).split()
    assert [reply.rule for reply in replies[3:]] == [
        "transaction_failed",
        "nothing_committed",
        None,
    ]
    assert "".join(reply.status for reply in replies) == "TTEEII"
    assert db.balances() == UNTOUCHED


def test_a_syntax_error_is_refused_with_its_position(db, guard, connect):
    sql = "SELECT 'é', FROM t"
    error = refused(connect(guard()).sql(sql), "unparsable", "I")
    assert error.position == connect(db).sql(sql).error.position


def test_two_phase_commit_is_refused_where_a_commit_is_guarded(db, guard, connect):
    client = connect(guard(max_rows_changed=1))
    client.each("BEGIN", "DO $$ BEGIN INSERT INTO t VALUES (1), (2); END $$")
    refused(client.sql("PREPARE TRANSACTION 'x'"), "not_allowed")
    assert db.rows("SELECT gid FROM pg_prepared_xacts WHERE database = %s", [db.name]) == []


def test_a_prepared_transaction_is_not_called_committed(db, guard, connect):
    client = connect(guard())
    assert client.each("BEGIN", insert(1), f"PREPARE TRANSACTION '{db.name}'").status == "I"
    assert (client.show("receipt")["outcome"], db.ids()) == ("unknown", [])
    client.each(f"COMMIT PREPARED '{db.name}'")
    assert db.ids() == [1]
