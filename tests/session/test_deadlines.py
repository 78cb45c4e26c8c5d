"""Each deadline falls at its stated moment, and not before."""

from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    MOVED,
    READ,
    SLEEP,
    UNTOUCHED,
    failed,
    refused,
    wait_for_rollback,
    wait_for_sleep,
)

from support.clocked import clocked
from support.wire import Q


def test_a_statement_has_its_whole_limit_and_no_more(db):
    client = clocked(db, statement_timeout="30s")
    client.each("BEGIN", DEBIT)
    client.advance(3600)
    client.send(Q(SLEEP))
    wait_for_sleep(db)
    assert client.advance(29.9).messages == []
    refused(client.advance(0.1), "timeout", "E")
    assert (db.sessions(), db.balances()) == (["idle"], UNTOUCHED)


def test_each_request_restarts_the_idle_timer(db):
    client = clocked(db, idle_in_transaction_timeout="1m")
    for sql in "BEGIN", DEBIT, READ:
        client.each(sql)
        assert client.advance(59).messages == []
    assert "idle" in refused(client.advance(1), "timeout").message
    assert db.balances() == UNTOUCHED


def test_the_transaction_timer_starts_anew_with_a_chain(db):
    client = clocked(db, transaction_timeout="5m")
    client.each("BEGIN", DEBIT, CREDIT)
    client.advance(299)
    client.each("COMMIT AND CHAIN", DEBIT)
    assert client.advance(299).messages == []
    refused(client.advance(1), "timeout")
    assert db.balances() == MOVED


def test_a_savepoint_can_be_used_until_its_grace_ends(db):
    client = clocked(db, savepoint_grace="10s")
    client.each("BEGIN", DEBIT, "SAVEPOINT s")
    failed(client.sql(BAD_READ), "42703", "E")
    client.advance(9.9)
    client.each("ROLLBACK TO s")
    client.advance(3600)
    failed(client.sql(BAD_READ), "42703", "E")
    client.advance(10)
    wait_for_rollback(db)
    refused(client.sql("ROLLBACK TO s"), "transaction_failed", "E")
    assert db.balances() == UNTOUCHED


def test_half_a_message_is_waited_for_a_minute(db):
    client = clocked(db)
    client.each("BEGIN", DEBIT)
    client.send(Q("COMMIT")[:7])
    assert client.advance(59).messages == []
    reply = client.advance(1)
    assert (reply.sqlstate, reply.closed, db.balances()) == ("08P01", True, UNTOUCHED)
