"""Each kind of tool can do what a refusal says, and its work then commits whole or not at all."""

import re

import pytest
from session.common import CREDIT, DEBIT, MOVED, READ, UNTOUCHED, failed, insert, refused, transact

from support.wire import Parse, Sync, X, dial

PROFILES = [
    {},
    {"allow": ["read", "write"], "tables": ["*.*"], "max_rows_changed": 9, "lock_timeout": "5s"},
    {"require_key": True, "isolation": "serializable", "recovery": "savepoint"},
]
SEVERAL = "cannot insert multiple commands into a prepared statement"


def key_comment(error):
    return re.search(r"/\* pgguard key='[^']+' \*/", error.message)[0]


@pytest.mark.parametrize("keys", PROFILES, ids=str)
def test_a_pooled_tool_that_sends_one_statement_a_call_can_write(db, guard, ledger, keys):
    proxy = guard(**keys)

    def call(sql):
        with dial(proxy) as client:
            return client.run(X(sql), Sync)

    comment = key_comment(refused(call(DEBIT), "write_outside_transaction", "I"))
    error = failed(call(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT"), "42601", "I")
    assert error.message.startswith(SEVERAL)
    assert (key_comment(error), db.balances()) == (comment, UNTOUCHED)
    whole = f"{comment} WITH debit AS ({DEBIT}) {CREDIT}"
    call(whole).ok()
    refused(call(whole), "already_applied")
    assert db.balances() == MOVED


def test_a_write_inside_a_function_is_offered_the_key_too(db, guard, connect, ledger):
    db.execute(f"CREATE FUNCTION add() RETURNS void LANGUAGE sql AS '{insert(1)}'")
    client = connect(guard())
    comment = key_comment(refused(client.sql("SELECT add()"), "write_outside_transaction"))
    client.sql(f"{comment} SELECT add()").ok()
    assert db.ids() == [1]


@pytest.mark.parametrize("keys", [*PROFILES, {"allow": ["read"]}, {"deny_tables": ["*.orders"]}])
def test_several_statements_in_one_parse_get_the_error_of_postgres(db, guard, keys):
    client = dial(guard(**keys))
    for sql in f"{DEBIT}; {CREDIT}", f"{READ}; {READ}", f"SET work_mem = 99; {READ}", "BEGIN; END":
        for messages in [X(sql)], [Parse(sql, "named")]:
            assert failed(client.run(*messages, Sync), "42601", "I").message.startswith(SEVERAL)
            client.each("BEGIN")
            for _ in "in the transaction", "after it has failed":
                assert failed(client.run(*messages, Sync), "42601").message.startswith(SEVERAL)
            client.each("ROLLBACK")
    assert db.balances() == UNTOUCHED


def test_several_statements_in_one_parse_fail_their_transaction(db, guard):
    client = dial(guard())
    client.each("BEGIN", DEBIT)
    failed(client.run(X(f"{CREDIT}; COMMIT"), Sync), "42601", "E")
    refused(client.sql("COMMIT"), "nothing_committed")
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize(
    "statements", [[DEBIT], [DEBIT, CREDIT], ["SELECT f()"], ["SET LOCAL work_mem = 99", DEBIT]]
)
def test_a_tools_own_transaction_is_advised_ahead_of_begin(db, guard, statements):
    db.execute(f"CREATE FUNCTION f() RETURNS void LANGUAGE sql AS '{insert(1)}'")
    advice = dial(guard()).sql(*statements).error.message.split("was kept.")[1]
    assert advice.startswith(" If your tool has a transaction option")
    assert advice.split(".")[0].endswith("add no BEGIN or COMMIT")


def test_no_refusal_inside_a_tools_transaction_asks_for_a_commit(db, guard, connect, ledger):
    client = connect(guard(require_key=True))
    for statements in [DEBIT], [f"/* pgguard key='' */ {DEBIT}"]:
        error = refused(transact(client, *statements), "key_required")
        assert "COMMIT" not in error.message
    phantom = refused(transact(client, "BEGIN"), "phantom_transaction")
    assert "with no BEGIN or COMMIT" in phantom.message
    batch = [f"{key_comment(error)} {insert(number)}" for number in (1, 2, 1)]
    failed(transact(client, *batch), "23505")
    assert db.ids() == []
    transact(client, *batch[:2]).ok()
    assert db.ids() == [1, 2]
