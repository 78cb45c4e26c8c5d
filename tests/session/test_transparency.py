"""Traffic that breaks no rule, and all traffic in observe mode, gets what Postgres would give."""

import pytest
from session.common import (
    BAD_READ,
    CONSERVED,
    CREDIT,
    DEBIT,
    DEBITED,
    DUPLICATE,
    READ,
    UNBOUNDED,
    audited,
    insert,
    keyed,
)

from support.wire import (
    Bind,
    Close,
    CopyData,
    CopyDone,
    CopyFail,
    Describe,
    Execute,
    Flush,
    FunctionCall,
    Parse,
    Q,
    Sync,
    X,
    dial,
)

SERIES = "SELECT generate_series(1, 5)"
LAWFUL = [
    [Q(""), Q(";"), Q("-- nothing"), X(""), Sync, Sync, Flush, Sync],
    [Q("COMMIT"), Q("ROLLBACK"), Q("SAVEPOINT s"), Q("LOCK t"), Q("SET LOCAL work_mem = '7MB'")],
    [Q("SELECT 1; SELECT now() > '2000-01-01';; SELECT 1/0; SELECT 2")],
    [Q("SET application_name = 'x'; SELECT pg_sleep(0); SELECT 1/0"), Q("SHOW application_name")],
    [Q("SELECT pg_sleep(0); COMMIT; SELECT 1")],
    [Q("SELECT pg_sleep(0); VACUUM t"), Q("DECLARE c CURSOR FOR SELECT pg_sleep(0)")],
    [Q(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT; {READ}"), Q("SET datestyle = 'German'")],
    [X("BEGIN"), Q("SAVEPOINT a"), X(insert(1)), Sync, X("COMMIT"), Sync],
    [Q("BEGIN"), Q("SAVEPOINT a"), Q(DUPLICATE), Q(READ), Q("ROLLBACK TO a"), Q("COMMIT")],
    [Q("BEGIN"), Q("DO $$ BEGIN RAISE NOTICE 'hello'; END $$"), Q("COMMIT AND CHAIN"), Q("END")],
    [Parse("SELECT $1::int", "s"), Describe("S", "s"), Sync, Parse(READ, "s"), Sync],
    [Bind(7, statement="s"), Describe("P"), Execute(), Execute(), Close("S", "s"), Sync],
    [Bind(statement="gone"), Execute(), Sync, Execute("gone"), Sync, Describe("P", "gone"), Sync],
    [Parse(SERIES), Bind(), Execute(limit=2), Execute(limit=2), Execute(limit=2), Sync],
    [Parse("SELECT pg_sleep(0)"), Sync, Bind(), Execute(), Sync, Bind(), Execute(), Sync],
    [Parse(READ), Sync, Q(""), Bind(), Execute(), Sync],
    [Parse("SELECT 1; SELECT 2"), Sync],
    [Q("BEGIN"), Parse(SERIES), Bind(portal="p"), Sync, Execute("p", 2), Sync, Q("FETCH 1 p")],
    [Execute("p"), Sync, Q("COMMIT"), Execute("p"), Sync],
    [Q("BEGIN"), Q("DECLARE c CURSOR WITH HOLD FOR TABLE orders"), Q("COMMIT"), Q("FETCH 2 c")],
    [Q("BEGIN"), Q("COPY t FROM STDIN"), CopyData("2\n3"), CopyData("\n"), CopyDone, Q("COMMIT")],
    [Q("BEGIN"), Q("COPY t FROM STDIN"), CopyFail(), CopyData("4\n"), CopyDone, Q("ROLLBACK")],
    [Q("COPY t TO STDOUT"), X("COPY t TO STDOUT (FORMAT binary)"), Sync],
    [Q("BEGIN"), FunctionCall(177, 1, 2), Q("COMMIT")],
    [X("BEGIN"), Parse(insert("$1"), "w"), Bind(51, statement="w"), Describe("P"), Execute(), Sync],
    [Describe("S", "w"), Bind(52, 53, statement="w"), Execute(), Sync, Q("ROLLBACK")],
    [Q("SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;"), Q("DISCARD ALL")],
    [Q("SELECT name FROM pg_prepared_statements"), Q("SELECT name FROM pg_cursors")],
]
UNLAWFUL = [
    [Q(DEBIT), Q(DUPLICATE), X(insert(8)), X(insert(9)), Sync, Q(UNBOUNDED), Q("SELEC 1")],
    [Q("BEGIN"), Q(DEBIT), Q(BAD_READ), Q(READ), Q(CREDIT), Q("COMMIT")],
    [Q("BEGIN"), Q("BEGIN"), Q("COMMIT"), Q(f"BEGIN; {DUPLICATE}; COMMIT"), Q("ROLLBACK")],
    [Q(keyed(CREDIT)), Q(keyed(CREDIT)), Q(keyed(CREDIT, "")), Q("TRUNCATE t")],
    [Q("SELECT nextval('credits_id_seq')"), Q("SELECT pg_sleep(0.1)"), FunctionCall(177, 1, 2)],
    [Q("BEGIN"), Q("SHOW transaction_isolation"), Q("SHOW transaction_read_only"), Q("COMMIT")],
    [Q("TABLE accounts"), Q("TABLE t")],
]
GENEROUS = {
    "max_rows_returned": 1000,
    "max_rows_changed": 1000,
    "statement_timeout": "1h",
    "transaction_timeout": "1h",
    "idle_in_transaction_timeout": "1h",
    "retry_attempts": 1000,
}
STRICT = {
    "require_where": True,
    "require_key": True,
    "duplicate_window": "1h",
    "max_rows_returned": 1,
    "max_rows_changed": 1,
    "statement_timeout": "10ms",
    "transaction_timeout": "10ms",
    "retry_attempts": 1,
    "deny_tables": ["public.t"],
    "check": [CONSERVED],
}


def comparable(reply):
    """A warning that pgguard gives in Postgres's place names no line of Postgres's source."""
    return reply.closed, [
        (kind, body.partition(b"\0F")[0].rstrip(b"\0") if kind == "N" else body)
        for kind, body in reply.messages
    ]


def assert_same_replies(direct, guarded, exchanges, cuts=()):
    differences = []
    for messages in exchanges:
        expected, actual = direct.run(*messages), guarded.run(*messages, cuts=cuts)
        if comparable(actual) != comparable(expected):
            differences.append(f"{messages}\n  direct  {expected}\n  guarded {actual}")
    assert not differences, "\n".join(differences)
    assert guarded.is_silent(0.05)


@pytest.mark.parametrize(
    "policy",
    [
        {},
        {"autocommit_writes": "single"},
        {"autocommit_writes": "allow", "recovery": "off"},
        {"recovery": "savepoint"},
        GENEROUS,
        {"check": [CONSERVED], "duplicate_window": "1h", "autocommit_writes": "allow"},
        {"destructive": "approve", "approve_above_rows_per_hour": 1000},
    ],
    ids=["default", "single", "allow", "savepoint", "limits", "checks", "approvals"],
)
def test_lawful_traffic_gets_the_same_replies(new_db, guard, ledger, policy):
    assert_same_replies(dial(new_db()), dial(guard(annotate_errors=False, **policy)), LAWFUL)


@pytest.mark.parametrize("policy", [{}, GENEROUS], ids=["default", "limits"])
def test_a_wrapper_does_not_make_a_stray_savepoint_work(db, guard, policy):
    for endpoint in (db, guard(**policy)):
        reply = dial(endpoint).run(Q("SELECT pg_sleep(0); SAVEPOINT s"))
        assert (reply.sqlstate, reply.status) == ("25P01", "I")


def test_it_does_not_matter_where_the_bytes_are_cut(new_db, guard):
    guarded = dial(guard(annotate_errors=False))
    assert_same_replies(dial(new_db()), guarded, LAWFUL, cuts=range(1, 400, 7))


@pytest.mark.parametrize(
    "policy", [{}, STRICT, {"allow": ["read"]}], ids=["default", "strict", "read only"]
)
def test_observe_mode_changes_no_reply(new_db, guard, ledger, policy):
    guarded = dial(guard(mode="observe", **policy))
    assert guarded.parameters["pgguard.mode"] == "observe"
    assert_same_replies(dial(new_db()), guarded, LAWFUL + UNLAWFUL)


def test_observe_mode_counts_and_logs_what_it_would_refuse(db, guard, connect):
    proxy = guard(mode="observe")
    connect(proxy).sql(DEBIT).ok()
    assert db.balances() == DEBITED
    assert audited(proxy, 1) == [("succeeded", "write_outside_transaction")]
    rule = "write_outside_transaction"
    assert proxy.metric("pgguard_refusals_total", rule=rule, mode="observe") == 1
    assert proxy.metric("pgguard_refusals_total", mode="enforce") == 0
