"""A portal or cursor that is fetched in parts writes at each fetch, and all of it is counted."""

import pytest
from session.common import BAD_READ, READ, attempt, failed, insert, refused, transact

from support.wire import Bind, Execute, Parse, Q, Sync, dial

ROWS = 50
BILLING = f"SELECT bill(g) FROM generate_series(1, {ROWS}) g"
COUNT = "SELECT count(*) FROM public.t"
LIMITS = {
    "cap": {"max_rows_changed": 10},
    "after": {"check": [{"name": "few", "tables": ["public.t"], "after": f"SELECT ({COUNT}) < 9"}]},
    "unchanged": {"check": [{"name": "few", "tables": ["public.t"], "unchanged": COUNT}]},
}
OPENINGS = {
    "portal": [Parse(BILLING), Bind(portal="c"), Execute("c", 1), Sync],
    "portal not yet run": [Parse(BILLING), Bind(portal="c"), Sync],
    "cursor": [Q(f"DECLARE c CURSOR FOR {BILLING}"), Q("FETCH 1 c")],
}
INTERLUDES = [
    ["SAVEPOINT s", BAD_READ, "ROLLBACK TO s"],
    ["SAVEPOINT s", insert(0), "ROLLBACK TO s", "RELEASE s"],
    ["SAVEPOINT s", "SAVEPOINT r", "ROLLBACK TO r", "ROLLBACK TO s"],
    [BAD_READ],  # pgguard's own savepoint undoes it
    [],
]
FETCHES = [[Execute("c"), Sync], [Q("FETCH ALL c")], [Q("MOVE ALL c")]]


@pytest.fixture(autouse=True)
def _billing(db):
    # The first call writes nothing, so that no guard has been woken before the portal resumes.
    db.execute("""
        CREATE FUNCTION bill(int) RETURNS int LANGUAGE sql
            AS 'INSERT INTO t SELECT $1 WHERE $1 > 1 RETURNING id'
    """)


def bill(client, opening, interlude, fetch):
    client.each("BEGIN")
    client.run(*OPENINGS[opening]).ok()
    attempt(client, *interlude)
    reply = client.run(*fetch)
    if reply.errors:
        client.each("ROLLBACK")
        return reply
    return client.sql("COMMIT")


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("limit", LIMITS)
def test_what_a_resumed_portal_writes_is_judged(db, guard, limit, opening):
    client = dial(guard(recovery="savepoint", **LIMITS[limit]))
    for interlude in INTERLUDES:
        for fetch in FETCHES:
            reply = bill(client, opening, interlude, fetch)
            rule = "too_many_rows" if limit == "cap" else "check_failed"
            assert (reply.rule, db.ids()) == (rule, []), (interlude, fetch)


@pytest.mark.parametrize("opening", OPENINGS)
def test_within_the_cap_it_commits_and_the_receipt_counts_it_all(db, guard, opening):
    client = dial(guard(recovery="savepoint", max_rows_changed=ROWS))
    for interlude in INTERLUDES:
        for fetch in FETCHES:
            bill(client, opening, interlude, fetch).ok()
            counted = client.show("receipt")["rows_changed"]
            assert (counted, len(db.ids())) == (ROWS - 1, ROWS - 1), (interlude, fetch)
            db.execute("DELETE FROM t")


@pytest.mark.parametrize("opening", OPENINGS)
def test_what_a_resumed_portal_writes_needs_a_key(db, guard, ledger, opening):
    client = dial(guard(recovery="savepoint", require_key=True))
    for fetch in FETCHES:
        refused(bill(client, opening, INTERLUDES[0], fetch), "key_required")
    assert db.ids() == []


def test_a_portal_resumed_in_the_same_batch_as_its_commit_is_judged(db, guard):
    client = dial(guard(max_rows_changed=10), extended=True)
    client.each("BEGIN")
    client.run(*OPENINGS["portal"]).ok()
    undo = client.request("SAVEPOINT s", "ROLLBACK TO s").removesuffix(Sync)
    refused(client.run(undo, Execute("c"), client.request("COMMIT")), "too_many_rows", "I")
    assert db.ids() == []


def test_rows_fetched_under_a_savepoint_are_undone_with_it(db, guard):
    client = dial(guard(**LIMITS["unchanged"]))
    client.each("BEGIN")
    client.run(*OPENINGS["portal"], Q("SAVEPOINT s"), Execute("c", 5), Sync).ok()
    client.each("ROLLBACK TO s", "COMMIT")
    transact(client, READ).ok()
    assert db.ids() == []


@pytest.mark.parametrize("fetch", FETCHES)
def test_a_fetch_after_a_second_begin_shows_that_the_transaction_is_no_phantom(db, guard, fetch):
    client = dial(guard())
    client.each("BEGIN")
    client.run(*OPENINGS["portal"]).ok()
    client.each("BEGIN")
    client.run(*fetch).ok()
    client.each("COMMIT")
    assert db.value(COUNT) == ROWS - 1


def test_a_portal_that_is_gone_is_not_taken_for_a_read_that_can_be_undone(db, guard):
    client = dial(guard(recovery="savepoint"))
    client.run(Q("BEGIN"), *OPENINGS["portal"], Q("ROLLBACK")).ok()
    client.each("BEGIN", insert(1))
    failed(client.run(Execute("c"), Sync), "34000", "E")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.ids() == []
