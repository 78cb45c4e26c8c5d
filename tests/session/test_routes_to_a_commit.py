"""No route to a commit gets past the guards."""

import pytest
from session.common import READ, insert, refused

from support.wire import Bind, CopyData, CopyDone, Execute, Parse, Q, Sync, X, dial

NO_THIRTEEN = {
    "name": "no thirteen",
    "tables": ["public.t"],
    "after": "SELECT NOT EXISTS (SELECT FROM public.t WHERE id = 13)",
}
ROUTES = {
    "explicit": lambda write: [Q("BEGIN"), Q(write), Q("COMMIT")],
    "explicit, extended": lambda write: [X("BEGIN"), Sync, X(write), Sync, X("END"), Sync],
    "implicit": lambda write: [Q(write)],
    "implicit, extended": lambda write: [X(write), Sync],
    "implicit, with a read": lambda write: [Q(f"{write}; {READ}")],
    "implicit, ended by COMMIT": lambda write: [Q(f"{write}; COMMIT")],
    "implicit, taken over by BEGIN": lambda write: [Q(f"{write}; BEGIN"), Q("COMMIT")],
    "chained": lambda write: [Q("BEGIN"), Q(write), Q("COMMIT AND CHAIN"), Q("ROLLBACK")],
    "after a chain": lambda write: [Q("BEGIN; ROLLBACK AND CHAIN"), Q(write), Q("COMMIT")],
    "pipelined": lambda write: [X("BEGIN"), X(write), X("COMMIT"), X(READ), Sync],
    "a Query behind an Execute": lambda write: [X("BEGIN"), X(write), Q("COMMIT")],
    "a Query behind a lone Execute": lambda write: [X(write), Q(READ)],
    "one Query": lambda write: [Q(f"BEGIN; {write}; COMMIT")],
    "in the middle of a Query": lambda write: [Q(f"BEGIN; {write}; COMMIT; BEGIN; {READ}; END")],
    "a COMMIT bound beforehand": lambda write: [
        *(X("BEGIN"), Parse("COMMIT", "end"), Bind(statement="end", portal="p"), Sync),
        *(Q(write), Execute("p"), Sync),
    ],
    "under a savepoint": lambda write: [Q(f"BEGIN; SAVEPOINT s; {write}"), Q("COMMIT")],
    "a prepared statement": lambda write: [Q(f"PREPARE p AS {write}"), Q("EXECUTE p")],
    "DO": lambda write: [Q(f"DO $$ BEGIN {write}; END $$")],
}


@pytest.fixture
def proxy(guard):
    return guard(autocommit_writes="allow", check=[NO_THIRTEEN])


@pytest.mark.parametrize("route", ROUTES)
def test_a_check_sees_every_commit(db, proxy, route):
    refused(dial(proxy).run(*ROUTES[route](insert(13))), "check_failed")
    dial(proxy).run(*ROUTES[route](insert(1))).ok()
    assert db.ids() == [1]


def test_a_check_sees_writes_that_no_text_shows(db, proxy):
    db.execute(f"""
        CREATE FUNCTION put() RETURNS int LANGUAGE sql AS '{insert(13)} RETURNING id';
        CREATE VIEW putting AS SELECT put()
    """)
    client = dial(proxy)
    refused(client.sql("SELECT put()"), "check_failed")
    refused(client.sql("SELECT * FROM putting"), "check_failed")
    refused(client.run(Q("COPY t FROM STDIN"), CopyData("13\n"), CopyDone), "check_failed")
    assert db.ids() == []


@pytest.mark.parametrize(
    "sql",
    [
        f"BEGIN; {insert(13)}; PREPARE TRANSACTION 'later'",
        f"DO $$ BEGIN {insert(13)}; COMMIT; END $$",
        "BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT put(); COMMIT",
    ],
    ids=["two-phase", "inside DO", "a held cursor"],
)
def test_a_commit_that_a_check_could_not_see_does_not_happen(db, proxy, sql):
    db.execute(f"CREATE FUNCTION put() RETURNS int LANGUAGE sql AS '{insert(13)} RETURNING id'")
    assert dial(proxy).sql(sql).sqlstate in ("42501", "2D000", "25006", "23000")
    assert (db.ids(), db.rows("SELECT FROM pg_prepared_xacts")) == ([], [])
