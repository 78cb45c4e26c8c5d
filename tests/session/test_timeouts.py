"""pgguard's own three timers."""

import pytest
from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    MOVED,
    READ,
    SLEEP,
    UNTOUCHED,
    attempt,
    insert,
    refused,
    wait_for_rollback,
)

from support import wait_until
from support.clocked import clocked
from support.wire import CopyData, CopyDone, Flush, Q, Sync, X, dial

# Long enough for a loaded machine to run the quick statements of these tests in time.
LIMIT = "500ms"
STUBBORN = """DO $$ BEGIN LOOP
    BEGIN PERFORM pg_sleep(0.1); EXCEPTION WHEN query_canceled THEN RETURN; END;
END LOOP; END $$"""


def test_a_slow_statement_is_stopped_on_the_server_whatever_was_set(db, guard, connect):
    client = connect(guard(statement_timeout=LIMIT))
    client.each("SET statement_timeout = 0")
    refused(client.sql(SLEEP), "timeout", "I")
    assert db.sessions() == ["idle"]
    assert client.sql(READ).value == "3"


def test_a_timeout_dooms_the_transaction_despite_a_savepoint(db, guard, connect):
    client = connect(guard(statement_timeout=LIMIT, recovery="savepoint"))
    client.each("BEGIN", DEBIT, "SAVEPOINT s")
    refused(client.sql(SLEEP), "timeout", "E")
    attempt(client, "ROLLBACK TO s", CREDIT, "COMMIT")
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize("unit", [["BEGIN", DEBIT, STUBBORN, "COMMIT"], [DEBIT, STUBBORN]])
def test_a_statement_that_swallows_the_cancel_still_commits_nothing(db, guard, connect, unit):
    client = connect(guard(statement_timeout=LIMIT, autocommit_writes="allow"))
    refused(client.sql(*unit), "timeout", "I")
    assert db.balances() == UNTOUCHED


def test_each_statement_of_a_request_has_the_whole_limit(guard, connect):
    client = connect(guard(statement_timeout="900ms"))
    assert len(client.sql(*["SELECT pg_sleep(0.2)"] * 5).ok().tags) == 5


def test_an_idle_session_meets_no_timer(db):
    limits = ["statement_timeout", "idle_in_transaction_timeout", "transaction_timeout"]
    client = clocked(db, **dict.fromkeys(limits, LIMIT))
    client.sql("BEGIN", READ, "COMMIT").ok()
    assert client.advance(86_400).messages == []
    client.sql("BEGIN", READ, "COMMIT").ok()


def test_a_commit_that_outlasts_the_limit_is_reported_as_it_ended(db, guard):
    db.execute(f"""
        CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS
            $f$ BEGIN EXECUTE $d$ {STUBBORN} $d$; RETURN NULL; END $f$;
        CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON t DEFERRABLE INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION linger()
    """)
    client = dial(guard(statement_timeout=LIMIT))
    client.each("BEGIN", insert(1))
    reply = client.sql("COMMIT")
    told = (reply.rule, reply.status, client.show("receipt")["outcome"], db.ids())
    assert told in [(None, "I", "committed", [1]), ("timeout", "I", "rolled_back", [])]


def test_a_copy_whose_data_stalls_times_out(db, guard):
    client = dial(guard(statement_timeout=LIMIT, autocommit_writes="single"))
    client.send(Q("COPY t FROM STDIN"), CopyData("1\n"))
    reply = client.read()
    assert reply.rule == "timeout"
    if not reply.closed:
        assert client.run(CopyData("2\n"), CopyDone, Q(READ)).value == "3"
    assert db.ids() == []


def test_an_idle_transaction_is_rolled_back_and_its_connection_ended(db, guard, connect):
    client = connect(guard(idle_in_transaction_timeout=LIMIT))
    client.each("SET idle_in_transaction_session_timeout = 0", "BEGIN", DEBIT)
    refused(client.read_to_end(), "timeout")
    assert db.column("SELECT balance FROM accounts ORDER BY id FOR UPDATE NOWAIT") == UNTOUCHED


def test_a_batch_left_without_its_sync_is_an_idle_transaction(db, guard):
    client = dial(guard(idle_in_transaction_timeout=LIMIT, autocommit_writes="single"))
    client.send(X(DEBIT), Flush)
    refused(client.read_to_end(), "timeout")
    wait_until(lambda: not db.sessions(), "the backend to end")
    assert db.balances() == UNTOUCHED


def test_half_a_message_does_not_hold_off_the_idle_timer(db, guard):
    client = dial(guard(idle_in_transaction_timeout=LIMIT))
    client.each("BEGIN", DEBIT)
    client.send(Q("COMMIT")[:7])
    refused(client.read_to_end(), "timeout")
    assert db.balances() == UNTOUCHED


def test_a_recovered_read_does_not_hold_its_locks_past_the_idle_timer(db, guard):
    client = dial(guard(idle_in_transaction_timeout=LIMIT))
    attempt(client, "BEGIN", BAD_READ, READ)
    wait_for_rollback(db)


def test_a_running_statement_is_not_idle(db, guard):
    client = dial(guard(idle_in_transaction_timeout=LIMIT))
    client.run(*map(Q, ["BEGIN", DEBIT, "SELECT pg_sleep(0.7)", CREDIT, "COMMIT"])).ok()
    assert db.balances() == MOVED


def test_a_long_transaction_is_stopped_in_a_statement(db, guard, connect):
    client = connect(guard(transaction_timeout=LIMIT))
    refused(client.sql("BEGIN", DEBIT, SLEEP, CREDIT, "COMMIT"), "timeout")
    assert db.balances() == UNTOUCHED


def test_a_long_transaction_is_stopped_between_statements(db, guard):
    client = dial(guard(transaction_timeout=LIMIT, autocommit_writes="allow"))
    client.sql("BEGIN", DEBIT).ok()
    wait_for_rollback(db)
    reply = client.run(X(CREDIT), Sync, Q("COMMIT"))
    assert reply.errors[0].rule == "timeout"
    assert db.balances() == UNTOUCHED


def test_many_quick_statements_do_not_outrun_the_transaction_timer(db, guard):
    client = dial(guard(transaction_timeout=LIMIT))
    client.sql("BEGIN", DEBIT).ok()
    (error,) = wait_until(lambda: client.sql(READ).errors, "the timeout")
    assert error.rule == "timeout"
    wait_for_rollback(db)
