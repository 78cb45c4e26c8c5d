"""An error from Postgres gains what to do next, and what was and was not kept."""

import re

from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    DUPLICATE,
    MOVED,
    attempt,
    failed,
    insert,
    transact,
)

from support.wire import dial

EARLIER = "still committed from earlier"
NOTHING_KEPT = "nothing in this transaction was kept"


def test_an_error_keeps_every_field_and_gains_a_suffix(db, guard, connect):
    direct, guarded = connect(db), connect(guard(autocommit_writes="single"))
    for sql in DUPLICATE, "SELECT regio FROM orders":
        expected, error = direct.sql(sql).error, guarded.sql(sql).error
        assert re.fullmatch(
            re.escape(expected.message) + r" \[pgguard: next=fix.*\]", error.message
        )
        assert error | {"M": ""} == expected | {"M": ""}


def test_the_suffix_can_be_turned_off(db, guard, connect):
    assert connect(guard(annotate_errors=False)).sql(BAD_READ) == connect(db).sql(BAD_READ)


def test_next_follows_the_class_of_the_error(guard, connect):
    client = connect(guard())
    for sqlstate, step in {
        "42P01": "fix",
        "23514": "fix",
        "22012": "fix",
        "42501": "stop",
        "40001": "retry",
        "40P01": "retry",
        "55P03": "retry",
        "40003": "inspect",
    }.items():
        reply = transact(client, f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$")
        assert f"[pgguard: next={step};" in failed(reply, sqlstate).message


def test_retry_is_not_advised_when_part_may_have_committed(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    reply = client.sql(f"DO $$ BEGIN {insert(1)}; COMMIT; RAISE SQLSTATE '40001'; END $$")
    assert ("next=inspect" in reply.message, db.ids()) == (True, [1])


def test_a_failed_write_names_what_stays_committed_even_after_a_reconnect(guard, connect):
    proxy = guard(autocommit_writes="single")
    with connect(proxy) as client:
        client.sql(DEBIT).ok()
    client = connect(proxy)
    suffix = rf"next=fix; {NOTHING_KEPT}; {EARLIER}: UPDATE accounts \(1 row, \d+s ago\)\]$"
    assert re.search(suffix, client.sql(DUPLICATE).message)
    assert EARLIER not in client.sql(BAD_READ).message
    assert EARLIER not in connect(proxy, application_name="other").sql(DUPLICATE).message


def test_work_that_was_rolled_back_is_not_named(guard, connect):
    client = connect(guard())
    client.each("BEGIN", DEBIT, "ROLLBACK")
    message = transact(client, DEBIT, DUPLICATE).message
    assert (NOTHING_KEPT in message, EARLIER in message) == (True, False)


def test_a_commit_earlier_in_the_same_request_is_named(db, guard, connect):
    client = connect(guard())
    for number, bad in enumerate([["BEGIN", DUPLICATE, "COMMIT"], [BAD_READ]]):
        reply = client.sql("BEGIN", insert(number), "COMMIT", *bad)
        assert re.search("committed.*INSERT t", reply.message), reply
    assert db.ids() == [0, 1]


def test_an_error_under_a_savepoint_does_not_say_that_all_is_lost(db, guard, connect):
    client = connect(guard())
    message = attempt(client, "BEGIN", DEBIT, "SAVEPOINT s", DUPLICATE)[-1].message
    client.each("ROLLBACK TO s", CREDIT, "COMMIT")
    assert (NOTHING_KEPT in message, db.balances()) == (False, MOVED)


def test_the_list_of_earlier_commits_stays_short(guard):
    client = dial(guard(autocommit_writes="single"))
    client.each(*map(insert, range(50)))
    transact(client, *map(insert, range(50, 250))).ok()
    assert len(client.sql(DUPLICATE).message) < 1000


def test_a_request_that_has_committed_is_not_to_be_retried_whole(db, guard, connect):
    slow = ["SET statement_timeout = 1", "SELECT pg_sleep(10)"]
    reply = connect(guard()).sql("BEGIN", DEBIT, "COMMIT", *slow)
    assert "next=inspect" in failed(reply, "57014").message
    assert db.balances() == [400, 0]
