"""What the ledger answers at COMMIT."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from psycopg import errors

from pgguard.approvals import requests
from pgguard.schema import admin
from pgguard.schema import approval_calls as calls
from pgguard.schema.stored_work import Ignored
from support import wait_until
from support.approvals import SCOPE, WORK, work_of

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


def rows(count, table="public.t"):
    return {table: {"update": count}}


def approved(agent, approver, *arguments, up_to=None, **options):
    request = agent.request(*arguments, **options)
    requests.decide(approver, request, True, "go on", up_to)
    return request


def expire(db):
    db.execute("UPDATE pgguard.approval_requests SET expires_at = now() - interval '2 hours'")


def test_approved_work_commits_once(asker, approver):
    agent = asker()
    assert agent.ask() == ("wanted", None, None)
    request, *stored = agent.store()
    assert stored == ["pending", "t", None]
    assert agent.store() == (request, "pending", "f", None)
    assert agent.ask(changes=rows(1), wanted=False) == ("pending", request, None)
    requests.decide(approver, request, True, "go on")
    assert agent.store() == (request, "approved", "f", "go on")

    assert agent.begin().ask() == ("approved", request, None)
    agent.execute("ROLLBACK")
    assert agent.status(request) == ("approved", "go on")

    assert agent.ask() == ("approved", request, None)
    assert agent.status(request) == ("applied", "go on")
    for count in (0, 2500, 9000):
        assert agent.ask(changes=rows(count), wanted=False) == ("applied", request, "r-1")
    assert agent.store() == (request, "applied", "f", "go on")


def test_a_fresh_key_makes_applied_work_new_but_lifts_no_denial(asker, approver):
    agent = asker()
    first = approved(agent, approver)
    assert agent.ask(key=True)[0] == "approved"
    assert agent.ask(key=True, wanted=False) == ("free", None, None)
    assert agent.ask(key=True) == ("wanted", None, None)
    second = agent.request(key=True)
    requests.decide(approver, second, False, "once is enough")
    assert agent.ask(key=True, wanted=False) == ("denied", second, "once is enough")
    assert agent.store(key=True) == (second, "denied", "f", "once is enough")
    assert agent.status(first)[0] == "applied"


def test_an_approval_covers_one_role_scope_and_set_of_values(db, asker, approver):
    def work(value="1", at="'09:00'", scope=SCOPE):
        sql = ["UPDATE t SET id = $1, at = ", Ignored("public.t.at", at)]
        return work_of((sql, [{"type": 23, "text": value}]), scope=scope)

    agent = asker()
    request = approved(agent, approver, work())
    assert agent.ask(work("2"))[0] == "wanted"
    assert agent.ask(work(scope={**SCOPE, "app.tenant": "7"}))[0] == "wanted"
    member = asker(db.create_role("IN ROLE agent"))
    member.execute("SET ROLE agent")
    assert member.ask(work())[0] == "wanted"
    assert member.status(request) is None
    assert agent.ask(work(at="'09:05'"))[0] == "approved"


def test_work_beyond_its_approval_asks_again(asker, approver):
    agent = asker()
    first = approved(agent, approver)
    answer, request, detail = agent.ask(changes=rows(2501))
    assert (answer, request) == ("exceeded", first)
    assert "it updates 2501 rows in public.t, and the approval is for 2500" in detail
    assert agent.ask(changes={"public.t": {"delete": 1}})[0] == "exceeded"
    assert agent.ask(changes=rows(1, "public.other"))[0] == "exceeded"
    assert agent.ask(destroyed=["drop table public.t"])[0] == "exceeded"
    assert agent.status(first)[0] == "approved"

    second = agent.request(changes=rows(2501), effect={"replaces": first})
    assert [agent.status(each)[0] for each in (first, second)] == ["expired", "pending"]
    with pytest.raises(errors.InvalidParameterValue, match="already changes 2501 rows"):
        requests.decide(approver, second, True, up_to=2000)
    requests.decide(approver, second, True, up_to=3000)
    assert agent.ask(changes=rows(3001))[0] == "exceeded"
    assert agent.ask(changes=rows(3000))[0] == "approved"


def test_an_approval_that_is_replaced_while_in_use_leaves_nothing_to_approve(asker, approver):
    agent = asker()
    first = approved(agent, approver)
    assert agent.begin().ask()[0] == "approved"
    second = asker().request(changes=rows(2501), effect={"replaces": first})
    agent.execute("COMMIT")
    assert [agent.status(each)[0] for each in (first, second)] == ["applied", "applied"]
    assert agent.store(changes=rows(2501))[1] == "applied"


def test_an_expired_request_counts_for_nothing_and_is_pruned(db, asker, approver):
    agent = asker()
    unused, waiting = approved(agent, approver), agent.request(work_of("DELETE FROM t"))
    approved(agent, approver, work_of("TRUNCATE t"))
    agent.ask(work_of("TRUNCATE t"))
    expire(db)
    assert agent.ask() == ("wanted", None, None)
    assert agent.status(unused)[0] == "expired"
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="is expired"):
        requests.decide(approver, waiting, True)

    live = approved(agent, approver)
    assert agent.ask()[:2] == ("approved", live)
    with db.server.connect(db.name) as owner:
        assert admin.prune(owner, 0.001, batch=2)["approvals"] == 3
    assert db.column("SELECT request FROM pgguard.approval_uses") == [live]
    assert agent.ask()[0] == "applied"


@pytest.mark.parametrize("level", LEVELS)
def test_sixteen_racing_resends_commit_once(db, asker, approver, level):
    agents = [asker() for _ in range(16)]
    start = Barrier(16)

    def store(agent):
        start.wait()
        return agent.store()

    def resend(number):
        agent = agents[number].begin(level)
        agent.execute("INSERT INTO t VALUES (%s)", [number])
        start.wait()
        answer = agent.ask()[0]
        agent.execute("COMMIT" if answer == "approved" else "ROLLBACK")
        return answer

    with ThreadPoolExecutor(16) as threads:
        stored = list(threads.map(store, agents))
        [request] = {each[0] for each in stored}
        assert [each[2] for each in stored].count("t") == 1
        requests.decide(approver, request, True)
        assert sorted(threads.map(resend, range(16))) == ["applied"] * 15 + ["approved"]
    assert len(db.ids()) == 1


def test_a_transaction_that_postgres_has_doomed_is_not_called_applied(asker, approver):
    one, other = asker(), asker()
    approved(one, approver)
    for number, agent in enumerate([one, other]):
        agent.begin("SERIALIZABLE").execute("SELECT * FROM t")
        agent.execute("INSERT INTO t VALUES (%s)", [number])
    other.execute("COMMIT")
    with pytest.raises(errors.SerializationFailure):
        one.ask()


def test_unrelated_serializable_transactions_do_not_abort_one_another(db, asker, approver):
    agents = [asker() for _ in range(6)]
    works = [work_of(f"INSERT INTO t VALUES ({number})") for number in range(6)]
    for work in works[:3]:
        approved(agents[0], approver, work)
    for number, agent in enumerate(agents):
        agent.begin("SERIALIZABLE").execute("INSERT INTO t VALUES (%s)", [number])
    for agent, work in zip(agents[:3], works[:3], strict=True):
        assert agent.ask(work, rows(1), wanted=False, limit=100)[0] == "approved"
    for agent, work in zip(agents[3:], works[3:], strict=True):  # these take turns at the count
        assert agent.ask(work, rows(1), wanted=False, limit=100)[0] == "free_then_settle"
        agent.execute("COMMIT")
        agent.call(calls.SETTLE)
    for agent in agents[:3]:
        agent.execute("COMMIT")
    assert db.ids() == list(range(6))


@pytest.mark.parametrize("level", LEVELS)
def test_slices_add_up_to_the_hourly_limit(db, asker, approver, level):
    def commit(count, agent=None, ending="COMMIT"):
        agent = agent or asker()
        answer, _, detail = agent.begin(level).ask(changes=rows(count), wanted=False, limit=250)
        agent.execute(ending)
        if answer == "free_then_settle":
            agent.call(calls.SETTLE)
        return answer.removesuffix("_then_settle"), detail

    agent = asker()
    approved(agent, approver, work_of("DELETE FROM t"))
    assert agent.ask(work_of("DELETE FROM t"), limit=250)[0] == "approved"
    assert commit(100, agent) == commit(100, ending="ROLLBACK") == commit(100) == ("free", None)
    assert commit(51) == ("hourly", "200")
    assert commit(250, asker(db.create_role())) == commit(50, agent) == commit(0) == ("free", None)
    assert commit(1) == ("hourly", "250")

    db.execute("UPDATE pgguard.approval_tally SET minute = minute - interval '62 minutes'")
    assert commit(250) == ("free", None)
    assert db.value("SELECT count(*) FROM pgguard.approval_tally WHERE login = 'agent'") == 1


def test_two_people_deciding_at_once_get_one_decision(db, asker, approver, new_approver):
    agent = asker()
    request = agent.request()
    with ThreadPoolExecutor() as threads:
        other = new_approver()
        with approver.transaction():
            approver.execute("SELECT pgguard.decide_approval(%s, false, 'no', NULL)", [request])
            second = threads.submit(requests.decide, other, request, True)
            wait_until(db.blocked)
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="has already denied"):
            second.result()
    assert agent.ask(WORK) == ("denied", request, "no")
    assert requests.find(approver, request).decided_by == approver.info.user
