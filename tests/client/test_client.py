"""The typed client, through a real proxy."""

import struct

import pytest

from pgguard.client.answers import Outcome
from pgguard.client.client import Client
from pgguard.client.connection import Allowance, UnguardedError
from pgguard.client.job import Job, Parameter, Statement
from support.approvals import Desk
from support.link import TO_CLIENT, TO_SERVER, Link

INT4 = 23
ONE = Statement("INSERT INTO t VALUES (1)")


@pytest.fixture(autouse=True)
def desk(db):
    return Desk(db, rows=20)


def test_a_job_takes_text_binary_and_copy_data_and_commits_once(db, guard):
    many = b"".join(b"%d\n" % n for n in range(3, 50_000))
    both = (Parameter(b"1"), Parameter(struct.pack("!i", 2), INT4, is_binary=True))
    statements = (
        Statement("INSERT INTO t VALUES ($1), ($2) RETURNING id", both),
        Statement("COPY t FROM STDIN", copy_data=many),
        Statement("COPY t TO STDOUT"),
        Statement("UPDATE items SET note = $1 WHERE id = 1", (Parameter(None),)),
    )
    client, job = Client(guard().dsn), Job(statements, key="it's */ k")
    first = client.commit(job, Allowance(rows=1, size=100))
    assert (first.outcome, first.failure) == (Outcome.COMMITTED, None)
    assert (first.results[0].rows, first.results[0].is_cut) == ([("1",)], True)
    assert [each.tag for each in first.results[:2]] == ["INSERT 0 2", "COPY 49997"]
    second = client.commit(job)
    assert (second.outcome, second.is_certain) == (Outcome.ALREADY_APPLIED, True)
    assert second.receipt.original.id == first.receipt.id
    assert db.ids() == list(range(1, 50_000))


@pytest.mark.parametrize(
    ("statement", "sqlstate", "position"),
    [
        (Statement("TABLE nope"), "42P01", 7),
        (Statement("COPY t FROM STDIN"), "57014", None),
        (Statement("COPY t FROM STDIN", copy_data=b"x\n" * 500_000), "22P02", None),
    ],
)
def test_a_failure_names_its_statement_and_keeps_nothing(db, guard, statement, sqlstate, position):
    answer = Client(guard().dsn).commit(Job((ONE, statement), key="k"))
    failure = answer.failure
    assert (failure.sqlstate, failure.statement, failure.position) == (sqlstate, 1, position)
    assert (answer.outcome, db.ids()) == (Outcome.ROLLED_BACK, [])


def test_each_statement_runs_in_its_scope(db, guard):
    note = "UPDATE public.items SET note = concat_ws('/', current_setting('app.a', true),"
    note += " current_schema) WHERE id = "
    statements = (
        Statement(note + "1"),
        Statement(note + "2", scope={"app.a": "two", "search_path": "pg_catalog"}),
        Statement(note + "3"),
    )
    Client(guard().dsn).commit(Job(statements, scope={"app.a": "it's"}))
    notes = db.column("SELECT note FROM items WHERE id <= 3 ORDER BY id")
    assert notes == ["it's/public", "two/pg_catalog", "it's/public"]


def test_a_held_job_gives_its_request(desk, guard):
    client = Client(guard(approve_above_rows=10).dsn)
    job = Job((Statement("UPDATE items SET n = n + 1"),), key="k")
    assert client.preview(job).preview.facts["rows_changed"] == 20
    held = client.commit(job)
    assert (held.is_held, held.request.status, desk.total()) == (True, "pending", 0)
    desk.deny(held.request.id, "Not today")
    with client.connect() as connection:
        found = connection.request_status(held.request.id)
        assert (found.status, found.note) == ("denied", "Not today")
        assert connection.request_status("apr_none") is None
    assert not client.commit(job).is_held


@pytest.mark.parametrize(
    ("key", "direction", "outcome", "ids"),
    [
        ("k", TO_CLIENT, Outcome.COMMITTED, [1]),
        ("k", TO_SERVER, Outcome.ROLLED_BACK, []),
        ("", TO_CLIENT, Outcome.UNKNOWN, [1]),
    ],
)
def test_a_lost_reply_is_settled_in_a_scope_that_the_job_set(
    db, guard, key, direction, outcome, ids
):
    job = Job((Statement("SET LOCAL app.tenant = 7"), ONE), key)
    with Link(guard().port) as link:
        link.cut_at(b"COMMIT\0", direction)
        answer = Client(db.dsn_for(port=link.port)).commit(job)
    assert (answer.outcome, db.ids()) == (outcome, ids)
    assert (answer.receipt is not None) == (outcome is Outcome.COMMITTED)


def test_nothing_is_sent_past_the_proxy(db):
    with pytest.raises(UnguardedError):
        Client(db.dsn).commit(Job((ONE,), key="k"))
    assert db.ids() == []


@pytest.mark.parametrize(
    "parts",
    [
        {"statements": (ONE,), "key": "k\nDELETE FROM t"},
        {"statements": (Statement("DELETE FROM t\0 WHERE id = 1"),)},
        {"statements": (Statement("SELECT $1", (Parameter(b"a\0b"),)),)},
    ],
)
def test_text_that_would_arrive_changed_makes_no_job(parts):
    with pytest.raises(ValueError, match="cannot hold"):
        Job(**parts)
