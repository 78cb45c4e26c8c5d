"""Each way that an attempt can end has its own result in the audit log."""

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
    audited,
    failed,
    refused,
    wait_for_sleep,
)

from support import wait_until
from support.link import TO_SERVER, Link
from support.wire import dial

SUCCEEDED = ("succeeded", None)


def test_a_wrong_read_and_then_a_right_one(db, guard, connect):
    proxy = guard()
    client = connect(proxy)
    attempt(client, "BEGIN", READ, BAD_READ)
    assert client.sql(READ).value == "3"
    assert db.rows("SELECT mode FROM pg_locks WHERE relation = 'orders'::regclass") == []
    assert client.show("history")["attempts"][0]["sqlstate"] == "42703"
    client.each("ROLLBACK")
    assert audited(proxy, 2) == [("failed", "42703"), SUCCEEDED]


def test_a_timeout(guard):
    proxy = guard(statement_timeout="100ms")
    refused(dial(proxy).sql(SLEEP), "timeout")
    assert audited(proxy, 1) == [("refused", "timeout")]


def test_a_cancel(db, guard):
    proxy = guard(statement_timeout="1h")
    client = dial(proxy)
    client.send(client.request(SLEEP))
    wait_for_sleep(db)
    client.cancel()
    failed(client.read(), "57014", "I")
    assert audited(proxy, 1) == [("failed", "57014")]


def test_denied_access(guard, connect):
    proxy = guard(deny_tables=["public.orders"])
    client = connect(proxy)
    refused(client.sql(READ), "not_allowed", "I")
    assert "next=stop" in failed(client.sql("TABLE pg_authid"), "42501", "I").message
    assert audited(proxy, 2) == [("refused", "not_allowed"), ("failed", "42501")]


@pytest.mark.parametrize("fault", [Link.cut_at, Link.silence_at], ids=["cut", "silent"])
def test_a_failed_rollback(db, guard, fault):
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}")
        client = dial(proxy)
        client.each("BEGIN", DEBIT)
        fault(link, b"ROLLBACK", TO_SERVER)
        client.send(client.request(BAD_READ), client.request("COMMIT"))
        reply = client.read_to_end()
        assert [error.sqlstate for error in reply.errors] == ["42703", "08006"]
        assert (reply.errors[1].rule, reply.errors[1].severity) == ("recovery_failed", "FATAL")
        link.resume()
        wait_until(lambda: not db.sessions(), "the server's socket to close")
    assert db.balances() == UNTOUCHED
    assert [result for result, _ in audited(proxy, 1)] == ["recovery_failed"]
    assert proxy.metric("pgguard_recoveries_total", result="failed") == 1


def test_an_exhausted_budget(guard):
    proxy = guard(retry_attempts=1)
    attempt(dial(proxy), BAD_READ, READ)
    assert audited(proxy, 2) == [("failed", "42703"), ("refused", "budget_exhausted")]


def test_what_survives_savepoint_recovery(db, guard, connect):
    proxy = guard(recovery="savepoint")
    attempt(connect(proxy), "BEGIN", DEBIT, BAD_READ, CREDIT, "COMMIT")
    assert db.balances() == MOVED
    (receipt,) = wait_until(lambda: [line["receipt"] for line in proxy.audit() if line["receipt"]])
    assert (receipt["outcome"], len(receipt["writes"])) == ("committed", 2)
    assert audited(proxy, 1)[-1][0] == "succeeded"
    assert proxy.metric("pgguard_recoveries_total", result="savepoint") == 1
