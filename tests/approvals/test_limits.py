"""What an agent can and cannot do by calling the ledger by hand."""

from contextlib import suppress

import pytest
from psycopg import errors

from pgguard.approvals import agents, approvers, requests
from pgguard.schema import approval_calls as calls
from pgguard.schema.admin import LedgerError
from support.approvals import work_of


def test_only_an_approver_reads_or_decides_and_never_their_own(db, asker, new_approver):
    agent = asker()
    request = agent.request()
    for call in [
        lambda c: requests.decide(c, request, True),
        lambda c: requests.search(c, limit=1),
        lambda c: c.execute("SELECT pgguard.read_approval(%s)", [request]),
        lambda c: agents.kill(c, "agent"),
        requests.count_waiting,
        approvers.listed,
        agents.paused,
    ]:
        with pytest.raises(errors.InsufficientPrivilege, match='"agent" is not an approver'):
            call(agent.connection)
    with pytest.raises(LedgerError, match="ledger's owner"):
        approvers.add(agent.connection, "agent")
    assert requests.count_waiting(db.connect(db.create_role("IN ROLE pg_monitor"))) == 1

    member = asker(db.create_role(f"IN ROLE {new_approver().info.user}"))
    with pytest.raises(errors.InsufficientPrivilege, match="their own request"):
        requests.decide(member.connection, member.request(), True)
    requests.decide(member.connection, request, True)
    assert agent.status(request) == ("approved", None)


def test_the_tables_are_closed_even_to_a_role_that_may_write_all_data(db, asker, approver):
    agent = asker(db.create_role("IN ROLE pg_read_all_data, pg_write_all_data"))
    request = agent.request()
    open_tables = """
        SELECT relname FROM pg_class WHERE relnamespace = 'pgguard'::regnamespace
            AND relkind <> 'i' AND NOT relrowsecurity AND relname ~ '^(approv|agent)'
    """
    assert db.column(open_tables) == []
    for statement in [
        "TABLE pgguard.approval_requests",
        "UPDATE pgguard.approval_requests SET approved = true",
        "INSERT INTO pgguard.approvers VALUES (session_user, '', now())",
    ]:
        with suppress(errors.InsufficientPrivilege):
            assert agent.execute(statement).rowcount == 0
    assert agent.status(request)[0] == "pending"


def test_a_request_does_not_change_once_stored(db, asker):
    agent = asker()
    agent.request()
    before = db.rows("TABLE pgguard.approval_requests")
    agent.request(changes={"public.t": {"delete": 10**6}}, reasons=["other"], seconds=10**6)
    assert db.rows("TABLE pgguard.approval_requests") == before


def test_undecided_requests_have_a_quota(db, asker, approver):
    agent = asker()
    decided = agent.request(work_of("decided"))
    requests.decide(approver, decided, False)
    for number in range(100):
        agent.request(work_of(str(number)))
    with pytest.raises(errors.ProgramLimitExceeded, match="as many requests waiting"):
        agent.request()
    assert asker(db.create_role()).store()[2] == "t"

    db.execute("UPDATE pgguard.approval_requests SET expires_at = now(), bytes = 16 * 1024 * 1024")
    agent.request()
    assert db.value("SELECT count(*) FROM pgguard.approval_requests WHERE login = 'agent'") == 6
    assert agent.status(decided)[0] == "denied"


def test_malformed_requests_are_refused(db, asker):
    agent = asker()
    for options in [
        {"changes": []},
        {"changes": {"t": 1}},
        {"changes": {"t": {"update": -1}}},
        {"changes": {"t": {"update": "1"}}},
        {"changes": {"t": {"update": 0.5}}},
        {"reasons": [{}]},
        {"reasons": ["x" * 2**20]},
        {"destroyed": None},
        {"seconds": "NaN"},
    ]:
        with pytest.raises(errors.InvalidParameterValue):
            agent.store(**options)
    shown = ("x" * 2**24, "[]", [], {}, [], None, 60, False, [])
    with pytest.raises(errors.InvalidParameterValue, match="work must be"):
        agent.call(calls.REQUEST, *shown, None, None, None, "agent", None)
    with pytest.raises(errors.InvalidParameterValue):
        agent.ask(changes={"t": {"update": -1000}}, wanted=False, limit=10)
    assert db.rows("TABLE pgguard.approval_requests") == []


def test_a_search_path_cannot_redirect_a_request(asker, approver):
    agent = asker()
    agent.execute("""
        CREATE SCHEMA decoy;
        CREATE FUNCTION decoy.trip() RETURNS boolean LANGUAGE plpgsql
            AS 'BEGIN RAISE ''the ledger ran a decoy''; END';
        CREATE FUNCTION decoy.equal(text, text) RETURNS boolean RETURN decoy.trip();
        CREATE OPERATOR decoy.= (LEFTARG = text, RIGHTARG = text, FUNCTION = decoy.equal);
        CREATE DOMAIN pg_temp.jsonb AS pg_catalog.jsonb CHECK (decoy.trip());
        SET search_path = pg_temp, decoy, pg_catalog
    """)
    assert agent.ask(wanted=False, limit=10**6)[0] == "free"
    requests.decide(approver, agent.request(), True)
    assert [agent.ask()[0], agent.ask()[0]] == ["approved", "applied"]
