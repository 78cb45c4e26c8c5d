"""The statements and assertions that the behaviour tests share."""

from support import wait_until

DEBIT = "UPDATE accounts SET balance = balance - 100 WHERE id = 1"
CREDIT = "UPDATE accounts SET balance = balance + 100 WHERE id = 2"
DUPLICATE = "INSERT INTO transfers VALUES (1001, 1, 2, 100)"
ORPHAN = "INSERT INTO child VALUES (99)"
BAD_READ = "SELECT nope FROM orders"
READ = "SELECT count(*) FROM orders"
SLEEP = "SELECT pg_sleep(100)"
UNBOUNDED = "DELETE FROM orders"  # refused under require_where

UNTOUCHED = [500, 0]
DEBITED = [400, 0]
MOVED = [400, 100]

MODES = ["refuse", "single", "allow"]
CONSERVED = {
    "name": "money is conserved",
    "tables": ["public.accounts"],
    "unchanged": "SELECT sum(balance) FROM public.accounts",
}

# Written out again here, because clients depend on these and the source must not drift.
SQLSTATES = {
    "25P01": "write_outside_transaction multi_statement_write",
    "25000": "phantom_transaction preview",
    "25P02": "transaction_failed nothing_committed",
    "08006": "recovery_failed upstream_lost",
    "08007": "outcome_unknown",
    "42601": "unparsable",
    "55000": "key_required ledger_missing journal_missing already_applied key_reused"
    " approval_required approval_denied",
    "23000": "check_failed",
    "54000": "too_many_rows too_large",
    "42501": "not_allowed missing_where destructive",
    "57014": "timeout",
    "53400": "budget_exhausted",
}


def insert(number):
    return f"INSERT INTO t VALUES ({number})"


def keyed(sql, key="k"):
    return f"/* pgguard key='{key}' */ {sql}"


def refused(reply, rule, status=None):
    """Assert that the reply holds exactly one error, this refusal, and return it."""
    __tracebackhide__ = True
    error = reply.error
    assert reply.rule == rule, f"expected {rule}: {reply}"
    assert error.message.startswith(f"pgguard[{rule}]: "), reply
    assert rule in SQLSTATES.get(error.sqlstate, "").split(), reply
    assert status in (None, reply.status), f"expected status {status}: {reply}"
    assert (error.severity == "FATAL") == reply.closed, reply
    return error


def failed(reply, sqlstate, status=None):
    """Assert that the reply holds exactly one error, from Postgres, and return it."""
    __tracebackhide__ = True
    assert (reply.sqlstate, reply.rule) == (sqlstate, None), f"expected {sqlstate}: {reply}"
    assert status in (None, reply.status), f"expected status {status}: {reply}"
    return reply.error


def attempt(client, *statements):
    """Send each statement as its own request, as a client that ignores errors does."""
    return [client.sql(sql) for sql in statements]


def transact(client, *statements):
    """Run BEGIN, the statements and COMMIT; at an error, roll back. Returns the last reply."""
    for sql in ("BEGIN", *statements, "COMMIT"):
        reply = client.sql(sql)
        if reply.errors:
            client.sql("ROLLBACK").ok()
            break
    return reply


def wait_for_rollback(db):
    wait_until(lambda: set(db.sessions()) <= {"idle"}, "the server's transaction to end")


def wait_for_sleep(db):
    asleep = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND wait_event = 'PgSleep'"
    wait_until(lambda: db.rows(asleep, [db.name]), "the statement to start")


def audited(proxy, count):
    """Result and rule or SQLSTATE of each line in the audit log, once there are that many."""
    wait_until(lambda: len(proxy.audit()) >= count, f"{count} audit lines")
    return [(line["result"], line["rule"] or line["sqlstate"]) for line in proxy.audit()]
