"""`after` checks of one name take turns, so two commits cannot each pass and together break it."""

import pytest
import tomli_w
from session.common import insert, refused, transact

from support import wait_until
from support.wire import dial

# Each evaluation stops at the gate, with its snapshot already taken.
SCHEMA = """
    CREATE TABLE doctors (id int PRIMARY KEY, active bool);
    INSERT INTO doctors VALUES (1, true), (2, true);
    CREATE FUNCTION gate(bool) RETURNS bool STABLE LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1; END';
    SELECT pg_advisory_lock(1)
"""
ON_CALL = {
    "name": "someone is on call",
    "tables": ["public.doctors"],
    "after": "SELECT public.gate(count(*) > 0) FROM public.doctors WHERE active",
}
ACTIVE = "SELECT count(*) FROM doctors WHERE active"


@pytest.fixture(autouse=True)
def _doctors(db):
    db.execute(SCHEMA)


def set_active(doctor, active=False):
    return f"UPDATE doctors SET active = {active} WHERE id = {doctor}"


def race(db, clients, requests):
    """Bring every request to the gate or its turn, open the gate, and return the rules met."""
    for waiting, (client, request) in enumerate(zip(clients, requests, strict=True), 1):
        client.send(client.request(*request))
        wait_until(lambda waiting=waiting: db.blocked() == waiting, "the commit to wait")
    db.execute("SELECT pg_advisory_unlock(1)")
    return [reply.rule or reply.sqlstate for reply in (client.read() for client in clients)]


@pytest.mark.parametrize("shape", ["BEGIN; {}; COMMIT", "{}", "BEGIN; {}; COMMIT AND CHAIN"])
def test_of_two_commits_that_together_break_a_check_one_fails(db, guard, connect, shape):
    proxy = guard(check=[ON_CALL], autocommit_writes="single")
    requests = [shape.format(set_active(doctor)).split(";") for doctor in (1, 2)]
    assert race(db, [connect(proxy), connect(proxy)], requests) == [None, "check_failed"]
    assert db.value(ACTIVE) == 1


def test_turns_span_proxies_roles_and_profiles_in_any_order_of_checks(db, guard):
    other = db.create_role("IN ROLE agent")
    checks = [ON_CALL, {**ON_CALL, "name": "the same again"}]
    profiles = [
        {"name": "one", "users": [other], "check": checks},
        {"name": "two", "check": checks[::-1]},
    ]
    policy = tomli_w.dumps({"version": 1, "profile": profiles})
    clients = [dial(guard(policy), other), dial(guard(policy))]
    for doctor, client in enumerate(clients, 1):
        client.each("BEGIN", set_active(doctor))
    assert race(db, clients, [["COMMIT"]] * 2) == [None, "check_failed"]
    assert db.value(ACTIVE) == 1


def test_commits_that_keep_the_rule_both_pass(db, guard, connect):
    proxy = guard(check=[ON_CALL])
    requests = [["BEGIN", set_active(1), "COMMIT"], ["BEGIN", set_active(2, True), "COMMIT"]]
    assert race(db, [connect(proxy), connect(proxy)], requests) == [None, None]
    assert db.value(ACTIVE) == 1


def test_only_a_commit_that_reaches_the_check_waits_for_a_turn(db, guard, connect):
    proxy = guard(check=[ON_CALL])
    holder, other = connect(proxy), connect(proxy, options="-c lock_timeout=1s")
    holder.send(holder.request("BEGIN", set_active(1), "COMMIT"))
    wait_until(db.blocked, "the check to start")
    transact(other, insert(1)).ok()
    other.each("BEGIN", set_active(2))
    db.execute("SELECT pg_advisory_unlock(1)")
    holder.read().ok()
    refused(other.sql("COMMIT"), "check_failed", "I")
    assert db.value("SELECT count(*) FROM pg_locks WHERE pid = %s", [other.pid]) == 0


@pytest.mark.parametrize("keys", [{}, {"statement_timeout": "1h"}], ids=["untimed", "timed"])
def test_a_cancel_ends_the_wait_for_a_turn_and_no_check_is_said_to_have_passed(db, guard, keys):
    proxy = guard(check=[ON_CALL], **keys)
    holder, waiter = dial(proxy), dial(proxy)
    for doctor, client in enumerate([holder, waiter], 1):
        client.each("BEGIN", set_active(doctor))
        client.send(client.request("COMMIT"))
        wait_until(lambda doctor=doctor: db.blocked() == doctor, "the commit to wait")
    waiter.cancel()
    assert waiter.read().sqlstate == "57014"
    receipt = waiter.show("receipt")
    assert (receipt["outcome"], receipt["checks"]) == ("rolled_back", [])
    db.execute("SELECT pg_advisory_unlock(1)")
    holder.read().ok()
    assert db.column("SELECT id FROM doctors WHERE active") == [2]


@pytest.mark.parametrize("keys", [{}, {"statement_timeout": "1h"}], ids=["untimed", "timed"])
def test_a_receipt_lists_the_checks_up_to_the_one_that_failed(db, guard, connect, keys):
    answers = {"first": "true", "second": "false", "third": "true"}
    checks = [{**ON_CALL, "name": name, "after": f"SELECT {ok}"} for name, ok in answers.items()]
    client = connect(guard(check=checks, **keys))
    assert '"second"' in refused(transact(client, set_active(1)), "check_failed", "I").message
    assert [tuple(each.values()) for each in client.show("receipt")["checks"]] == [
        ("first", True),
        ("second", False),
    ]
    assert db.value(ACTIVE) == 2


def test_a_deferred_constraint_waits_for_another_commit_without_deadlock(db, guard, connect):
    db.execute("""
        CREATE TABLE shifts (id int UNIQUE DEFERRABLE INITIALLY DEFERRED);
        SELECT pg_advisory_unlock(1)
    """)
    proxy = guard(check=[ON_CALL])
    first, second = connect(proxy), connect(proxy)
    for doctor, client in enumerate([first, second], 1):
        client.each("BEGIN", set_active(doctor, True), "INSERT INTO shifts VALUES (1)")
    second.send(second.request("COMMIT"))
    wait_until(db.blocked, "the constraint to wait")
    first.each("COMMIT")
    assert (second.read().sqlstate, db.column("TABLE shifts")) == ("23505", [1])
