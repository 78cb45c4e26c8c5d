"""What the ledger does when a request is withdrawn, claimed, fails or is tried again."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg import errors

from pgguard.approvals import requests
from support import wait_until
from support.approvals import work_of

CLAIM = b"SELECT * FROM pgguard.claim_request($1, $2)"
LEVELS = ["READ COMMITTED", "REPEATABLE READ"]


def withdraw(agent, request):
    return agent.call(b"SELECT pgguard.withdraw($1)", request)[0]


def finish(agent, request, secret, failure):
    return agent.call(b"SELECT pgguard.finish_applying($1, $2, $3)", request, secret, failure)[0]


def due(db, agent, approver):
    request = agent.request()
    db.execute("UPDATE pgguard.approval_requests SET applier = 'pgguard'")
    requests.decide(approver, request, True)
    return request


def claimed(agent, secret, seconds="60"):
    result = agent.connection.pgconn.exec_params(CLAIM, [secret.encode(), seconds.encode()])
    assert not result.error_message
    return result.get_value(0, 0).decode() if result.ntuples else None


@pytest.mark.parametrize("is_approved", [False, True])
def test_withdrawn_work_must_be_asked_for_anew(asker, approver, is_approved):
    agent = asker()
    request = agent.request()
    if is_approved:
        requests.decide(approver, request, True)
    assert withdraw(agent, request) == withdraw(agent, request) == "withdrawn"
    assert requests.count_waiting(approver) == 0
    assert requests.find(approver, request).withdrawn_at is not None
    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        requests.decide(approver, request, True)
    assert agent.ask()[0] == "wanted"
    again = agent.request()
    assert (agent.status(request)[0], agent.status(again)[0]) == ("withdrawn", "pending")


def test_withdrawing_lifts_no_denial_and_reaches_no_other_roles_request(asker, approver):
    agent = asker()
    request = agent.request()
    with pytest.raises(errors.NoDataFound):
        approver.execute("SELECT pgguard.withdraw(%s)", [request])
    requests.decide(approver, request, False)
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="is denied"):
        withdraw(agent, request)
    assert agent.ask()[0] == "denied"


def test_withdrawing_makes_room_for_another_request(asker):
    agent = asker()
    made = [agent.request(work_of(f"DELETE FROM t{number}")) for number in range(100)]
    withdraw(agent, made[0])
    assert agent.status(agent.request()) == ("pending", None)


@pytest.mark.parametrize("level", LEVELS)
def test_a_withdrawal_waits_for_a_commit_and_says_that_it_came_too_late(db, asker, approver, level):
    agent, other = asker(), asker()
    request = due(db, agent, approver)
    assert agent.begin().ask()[0] == "approved"
    with ThreadPoolExecutor() as pool:
        withdrawing = pool.submit(withdraw, other.begin(level), request)
        wait_until(lambda: db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        agent.execute("COMMIT")
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="is applied"):
            withdrawing.result()


def test_an_older_snapshot_cannot_use_a_withdrawn_approval(db, asker, approver):
    agent, other = asker(), asker()
    request = due(db, agent, approver)
    agent.begin("REPEATABLE READ").execute("SELECT")
    withdraw(other, request)
    with pytest.raises(errors.SerializationFailure):
        agent.ask()


def test_one_replica_at_a_time_claims_a_request(db, asker, approver):
    agent = asker()
    request = due(db, agent, approver)
    assert claimed(asker(db.create_role()), "stranger") is None
    assert claimed(agent, "first", "0") == request
    assert claimed(agent, "second") == request
    assert claimed(agent, "third") is None
    assert finish(agent, request, "first", "too late") is None
    assert agent.status(request) == ("approved", None)


def test_no_other_statement_can_claim_for_its_caller(db, asker, approver):
    agent = asker()
    due(db, agent, approver)
    with pytest.raises(errors.InsufficientPrivilege):
        agent.execute("DO $$ BEGIN PERFORM pgguard.claim_request('mine', 60); END $$")


def test_a_failure_keeps_its_cause_until_an_approver_tries_again(db, asker, approver):
    agent = asker()
    request = due(db, agent, approver)
    claimed(agent, "secret", "0")
    assert finish(agent, request, "secret", "division by zero") == "failed"
    assert agent.status(request) == ("failed", "division by zero")
    assert requests.find(approver, request).failure == "division by zero"
    assert claimed(agent, "other") is None
    assert agent.store()[:3] == (request, "approved", "f")
    with pytest.raises(errors.InsufficientPrivilege):
        requests.retry(agent.connection, request)

    requests.retry(approver, request)
    assert claimed(agent, "other") == request
    assert finish(agent, request, "other", "again") == "failed"
    assert agent.ask()[0] == "approved"
    found = requests.find(approver, request)
    assert (found.status, found.failure) == ("applied", None)
