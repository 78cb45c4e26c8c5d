"""An agent that keeps failing is stopped for a while."""

import re

import pytest
from session.common import (
    BAD_READ,
    DEBIT,
    DUPLICATE,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    refused,
    transact,
)

from support.clocked import clocked


def test_the_budget_belongs_to_the_agent_and_survives_reconnects(db, guard, connect):
    proxy = guard(retry_attempts=3)
    for _ in range(3):
        with connect(proxy) as client:
            failed(client.sql(BAD_READ), "42703")
    client = connect(proxy)
    message = refused(client.sql(READ), "budget_exhausted", "I").message
    assert "42703" in message
    assert re.search(r"\d+ ?(s|seconds|m)\b", message)
    refused(transact(client, DEBIT), "budget_exhausted")
    assert db.balances() == UNTOUCHED
    assert connect(proxy, application_name="other").sql(READ).value == "3"


def test_a_transaction_is_one_attempt_however_many_errors_it_meets(guard, connect):
    client = connect(guard(retry_attempts=2))
    attempt(client, "BEGIN", DUPLICATE, DEBIT, DEBIT, "COMMIT")
    failed(transact(client, DUPLICATE), "23505")
    refused(transact(client, insert(1)), "budget_exhausted")


def test_refusals_count(guard, connect):
    replies = attempt(connect(guard(retry_attempts=2)), DEBIT, DEBIT, DEBIT)
    assert [reply.sqlstate for reply in replies] == ["25P01", "25P01", "53400"]


def test_a_committed_write_resets_the_budget(db, guard, connect):
    client = connect(guard(retry_attempts=2))
    for number in range(3):
        failed(transact(client, DUPLICATE), "23505")
        transact(client, insert(number)).ok()
    assert db.ids() == [0, 1, 2]


def test_a_read_resets_the_budget_only_after_failed_reads(guard, connect):
    client = connect(guard(retry_attempts=2))
    for _ in range(3):
        failed(client.sql(BAD_READ), "42703")
        client.each(READ)
    failed(transact(client, DUPLICATE), "23505")
    client.each(READ, "BEGIN", insert(1), "ROLLBACK")
    failed(transact(client, DUPLICATE), "23505")
    refused(transact(client, insert(1)), "budget_exhausted")


@pytest.mark.parametrize(
    ("keys", "write"),
    [
        ({}, ["CREATE EXTENSION IF NOT EXISTS citext"]),
        ({"allow": ["read"]}, ["CREATE EXTENSION IF NOT EXISTS citext"]),
        ({"allow": ["read"]}, ["VACUUM t"]),
        ({"recovery": "savepoint"}, ["BEGIN", READ, DUPLICATE, "COMMIT"]),
        ({}, ["INSERT INTO t VALUES (1"]),
        ({}, ["SELECT spend(1)"]),
        ({}, ["BEGIN", "SELECT report()", "SELECT spend(1)", "COMMIT"]),
    ],
    ids=str,
)
def test_failed_writes_pause_that_work_and_no_read(db, guard, connect, keys, write):
    db.execute(f"CREATE FUNCTION spend(int) RETURNS void LANGUAGE sql AS '{DUPLICATE}'")
    db.execute(f"CREATE FUNCTION report() RETURNS bigint LANGUAGE sql AS '{READ}'")
    client = connect(guard(retry_attempts=2, **keys))
    rules = []
    for _ in range(3):
        rules.append(next(each for each in attempt(client, *write, "ROLLBACK") if each.errors).rule)
        if len(rules) == 1 and "SELECT report()" in write:
            continue  # a function that fails may only have read, so a good read would forgive it
        assert client.sql(READ).value == client.sql("SELECT report()").value == "3"
        client.each("BEGIN", "SET LOCAL work_mem = '8MB'", READ, "COMMIT")
    assert "budget_exhausted" not in rules[:2]
    assert rules[2] in ("budget_exhausted", "unparsable")
    assert "only read" in refused(transact(client, insert(1)), "budget_exhausted").message
    assert db.ids() == []


def test_a_built_in_that_writes_is_no_failed_read_under_a_read_only_profile(guard, connect):
    client = connect(guard(retry_attempts=2, allow=["read"]))
    replies = attempt(client, *["SELECT pg_notify('started', '')"] * 3)
    assert [reply.rule for reply in replies] == ["not_allowed", "not_allowed", "budget_exhausted"]
    assert client.sql(READ).value == "3"


def test_a_paused_write_cannot_follow_a_read_in(db, guard, connect):
    client = connect(guard(retry_attempts=1, autocommit_writes="allow"))
    failed(client.sql(DUPLICATE), "23505")
    refused(client.sql(READ, insert(1)), "budget_exhausted", "I")
    refused(client.sql("BEGIN", READ, insert(1), "COMMIT"), "budget_exhausted")
    client.each("ROLLBACK")
    refused(transact(client, READ, insert(1)), "budget_exhausted")
    assert db.ids() == []


def test_failed_writes_do_not_bring_a_pause_of_reads_nearer(guard, connect):
    client = connect(guard(retry_attempts=3))
    attempt(client, DEBIT, DEBIT, BAD_READ, BAD_READ)
    client.each(READ)
    replies = attempt(client, BAD_READ, BAD_READ, BAD_READ, READ)
    assert [reply.sqlstate for reply in replies] == ["42703", "42703", "42703", "53400"]


def test_a_transaction_that_began_before_the_pause_may_finish(db, guard, connect):
    proxy = guard(retry_attempts=2)
    under_way = connect(proxy)
    under_way.each("BEGIN", insert(1))
    refused(attempt(connect(proxy), DEBIT, DEBIT, DEBIT)[-1], "budget_exhausted")
    under_way.each(insert(2), "COMMIT")
    assert db.ids() == [1, 2]


def test_a_pause_of_writes_ends_while_the_agent_reads(db):
    client = clocked(db, retry_attempts=2, retry_cooldown="1m")
    attempt(client, DEBIT, DEBIT)
    client.advance(59)
    client.each(READ)
    refused(transact(client, insert(1)), "budget_exhausted")
    client.advance(1)
    transact(client, insert(2)).ok()
    assert db.ids() == [2]


def test_a_tools_empty_transactions_and_pings_do_not_reset_the_budget(guard, connect):
    client = connect(guard(retry_attempts=2))
    attempt(client, BAD_READ, "", "ROLLBACK", "BEGIN", "COMMIT", "SHOW pgguard.history", BAD_READ)
    refused(client.sql(READ), "budget_exhausted")


def test_failing_reads_behind_the_fence_spend_the_budget(guard, connect):
    replies = attempt(connect(guard(retry_attempts=3)), "BEGIN", *[BAD_READ] * 6)
    refused(replies[-1], "budget_exhausted")


def test_rollback_pings_and_show_are_always_allowed(guard, connect):
    proxy = guard(retry_attempts=1)
    client = connect(proxy)
    attempt(client, "BEGIN", BAD_READ, "ROLLBACK")
    refused(client.sql(READ), "budget_exhausted")
    client.each("ROLLBACK", "", "SHOW pgguard.receipt")
    assert client.show("history")["attempts"][0]["sqlstate"] == "42703"


def test_the_cooldown_ends_even_for_an_agent_that_keeps_knocking(db):
    client = clocked(db, retry_attempts=2, retry_cooldown="1m")
    attempt(client, BAD_READ, BAD_READ)
    for _ in range(6):
        refused(client.sql(READ), "budget_exhausted")
        client.advance(10)
    failed(client.sql(BAD_READ), "42703")
    assert client.sql(READ).value == "3"


def test_time_spent_failing_exhausts_the_budget(db):
    client = clocked(db, retry_elapsed="1m")
    failed(client.sql(BAD_READ), "42703")
    client.advance(59)
    failed(client.sql(BAD_READ), "42703")
    client.advance(1)
    failed(client.sql(BAD_READ), "42703")
    refused(client.sql(READ), "budget_exhausted")


def test_an_exhausted_budget_lets_no_half_unit_commit(db):
    client = clocked(db, retry_attempts=1, retry_cooldown="1m", autocommit_writes="allow")
    failed(client.sql(BAD_READ), "42703")
    refused(client.sql("BEGIN"), "budget_exhausted", "E")
    client.advance(60)
    refused(client.sql(DEBIT), "transaction_failed")
    client.each("ROLLBACK")
    assert db.balances() == UNTOUCHED
