"""P6: work that needs approval commits only under an approval of that work, once.

Each job adds rows that name it, so the table says what committed, and how often.
"""

import random
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import product
from typing import NamedTuple

import psycopg
import pytest
from torture import scale

from support import wait_until
from support.approvals import Desk, request_in
from support.link import TO_CLIENT, TO_SERVER, Link
from support.wire import Bind, CopyData, Execute, Parse, Q, Sync, X, dial, frame

FREE_ROWS = 3
SCHEMA = """
    CREATE TABLE entries (job text, tenant text DEFAULT current_setting('app.tenant', true));
    CREATE FUNCTION enter(job text, n int) RETURNS void LANGUAGE sql
        AS 'INSERT INTO entries SELECT job FROM generate_series(1, n)';
    CREATE TABLE late (job text, n int);
    CREATE FUNCTION enter_late() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM enter(NEW.job, NEW.n); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER late AFTER INSERT ON late INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION enter_late()
"""
INSERT = "INSERT INTO entries SELECT {} FROM generate_series(1, {})"
LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
FORMS = {
    "constants": lambda name, rows: [INSERT.format(f"'{name}'", rows)],
    "slices": lambda name, rows: [f"INSERT INTO entries VALUES ('{name}')"] * rows,
    "function": lambda name, rows: [f"SELECT enter('{name}', {rows})"],
    "do": lambda name, rows: [f"DO $$ BEGIN PERFORM enter('{name}', {rows}); END $$"],
    "deferred": lambda name, rows: [f"INSERT INTO late VALUES ('{name}', {rows})"],
    "execute": lambda name, rows: [f"EXECUTE by_sql('{name}', {rows})"],
    "parameters": lambda name, rows: [X(INSERT.format("$1", "$2::int"), name, str(rows))],
    "named": lambda name, rows: [Bind(name, str(rows), statement="by_parse") + Execute()],
    "copy": lambda name, rows: [
        X("COPY entries (job) FROM STDIN") + CopyData(f"{name}\n" * rows) + frame("c")
    ],
}


class Job(NamedTuple):
    form: str
    name: str
    rows: int
    tenant: str


def statements_of(job, chance, key):
    """The job, among things that make no difference to it. The last statement ends it."""
    comment = f"/* pgguard key='{key}' */" if key else ""
    body = FORMS[job.form](job.name, job.rows)
    undone = ["SAVEPOINT s", INSERT.format("'undone'", 9), "ROLLBACK TO s"]
    for noise in (undone, ["SELECT count(*) FROM t"], ["SAVEPOINT r", "RELEASE r"]):
        if chance.random() < 0.3:
            body = [*noise, *body] if chance.random() < 0.5 else [*body, *noise]
    begin = f"BEGIN ISOLATION LEVEL {chance.choice(LEVELS)} {comment}"
    end = chance.choices(["COMMIT", "END", "ROLLBACK"], [6, 2, 1])[0]
    return [begin, f"SET LOCAL app.tenant = '{job.tenant}'", *body, end]


def send(client, statements, chance):
    """One by one, as one Query or as one pipeline. Gives the last reply."""
    texts = all(isinstance(each, str) for each in statements)
    messages = [X(each) if isinstance(each, str) else each for each in statements]
    way = chance.choice(["pipeline", "query", "steps"])
    if way == "query" and texts:
        return client.run(Q("; ".join(statements)))
    if way == "pipeline":
        return client.run(*messages, Sync)
    for statement, message in zip(statements, messages, strict=True):
        reply = client.run(Q(statement)) if texts else client.run(message, Sync)
    return reply


@pytest.mark.timeout(300 + scale.PROGRAMS)
def test_generated_work_commits_exactly_when_a_model_of_its_request_says(db, guard, report):
    desk = Desk(db)
    db.execute(SCHEMA)
    chance = random.Random(scale.SEED)
    clients = [dial(guard(approve_above_rows=FREE_ROWS)) for _ in range(2)]
    for client in clients:
        client.sql(f"PREPARE by_sql(text, int) AS {INSERT.format('$1', '$2')}").ok()
        client.run(Parse(INSERT.format("$1", "$2::int"), "by_parse"), Sync).ok()
    requests, statuses, expected, counts = {}, {}, Counter(), Counter()

    job = None
    for number in range(scale.PROGRAMS // 2):
        # Mostly the same job again, or one that differs from it in one respect.
        fresh = Job(chance.choice([*FORMS]), f"j{number}", chance.choice([1, 4, 5]), "a")
        near = (
            [fresh] if job is None else [job, job._replace(tenant="b"), job._replace(rows=6), fresh]
        )
        job = chance.choices(near, [12, 1, 1, 2][: len(near)])[0]
        key = f"k{number}" if chance.random() < 0.15 else ""
        statements = statements_of(job, chance, key)
        reply = send(chance.choice(clients), statements, chance)

        status = statuses.get(job)
        if status == "applied" and key:
            status = None
        if statements[-1] == "ROLLBACK":
            verdict = None
        elif status == "approved" or job.rows <= FREE_ROWS:
            verdict = None
            expected[job.name, job.tenant] += job.rows
            if status:
                statuses[job] = "applied"
        else:
            verdicts = {"denied": "approval_denied", "applied": "already_applied"}
            verdict = verdicts.get(status, "approval_required")
        assert (reply.rule, len(reply.errors), reply.status) == (verdict, bool(verdict), "I"), (
            statements,
            reply,
        )
        counts[f"{verdict or statements[-1]}, when {status}"] += 1
        if verdict == "approval_required":
            request = request_in(reply.message)
            assert (request == requests.get(job)) == (status == "pending")
            assert status or request not in requests.values()
            requests[job], statuses[job] = request, "pending"
        decide(db, desk, requests.get(job), statuses, job, chance)
        found = db.rows(
            "SELECT job, tenant, count(*) FROM entries WHERE job = %s GROUP BY 1, 2", [job.name]
        )
        assert all(expected[name, tenant] == rows for name, tenant, rows in found), statements

    found = db.rows("SELECT job, tenant, count(*) FROM entries GROUP BY 1, 2")
    assert {(name, tenant): rows for name, tenant, rows in found} == +expected
    if scale.IS_LONG:
        report(f"Approvals on Postgres {db.server.version}, seed {scale.SEED}", counts)
    for seen in (
        "COMMIT, when approved",
        "already_applied, when applied",
        "ROLLBACK, when approved",
    ):
        assert counts[seen], seen


def decide(db, desk, request, statuses, job, chance):
    status = statuses.get(job)
    roll = chance.random()
    if status == "pending" and roll < 0.6:
        desk.approve(request)
        statuses[job] = "approved"
    elif status == "pending" and roll < 0.7:
        desk.deny(request, None)
        statuses[job] = "denied"
    elif status and roll > 0.85:
        db.execute(
            "UPDATE pgguard.approval_requests SET expires_at = now() WHERE id = %s", [request]
        )
        del statuses[job]
    if [*statuses.values()].count("pending") > 50:  # a role may leave only so many waiting
        for other in [each for each in statuses if statuses[each] == "pending" and each != job]:
            del statuses[other]
        db.execute(
            "UPDATE pgguard.approval_requests SET expires_at = now()"
            " WHERE approved IS NULL AND id IS DISTINCT FROM %s",
            [request],
        )


def try_job(dsn, name):
    """What the client was told: a rule, "committed", or "lost"."""
    try:
        with psycopg.connect(dsn, connect_timeout=10) as connection:
            connection.execute(INSERT.format("%s", FREE_ROWS + 1), [name])
    except psycopg.Error as error:
        rule = error.diag.constraint_name
        return rule if error.sqlstate == "55000" else "lost"
    return "committed"


def commits(db, name):
    return db.value("SELECT count(*) FROM entries WHERE job = %s", [name]) / (FREE_ROWS + 1)


def test_a_cut_at_any_step_of_asking_or_resending_commits_at_most_once(db, guard):
    desk = Desk(db)
    db.execute(SCHEMA)
    # Where the link breaks while the work asks, and where while it is sent again.
    steps = [((b"request_approval($", TO_SERVER), (b"ask_approval($", TO_SERVER))]
    steps += [((b"COMMIT", direction),) * 2 for direction in (TO_SERVER, TO_CLIENT)]
    with Link(db.port) as link:
        upstream = f"postgresql://127.0.0.1:{link.port}"
        faulty = guard(approve_above_rows=FREE_ROWS, upstream=upstream)
        sound = guard(approve_above_rows=FREE_ROWS)
        for number, (step, when) in enumerate(product(steps, ["before", "through", "after"]), 1):
            name, (asking, resending) = f"j{number}", step
            trap = link.cut_at(*asking, when)
            assert try_job(faulty.dsn, name) in ("lost", "approval_required")
            trap.wait()
            assert try_job(sound.dsn, name) == "approval_required"
            assert (len(desk.all()), commits(db, name)) == (number, 0)

            request = desk.all()[0].id
            desk.approve(request)
            trap = link.cut_at(*resending, when)
            first = try_job(faulty.dsn, name)
            trap.wait()
            second = try_job(sound.dsn, name)
            assert (first, second) in [
                ("lost", "committed"),
                *product(["lost", "committed"], ["already_applied"]),
            ]
            assert (commits(db, name), desk.find(request).status) == (1, "applied")


@pytest.mark.timeout(300 + 5 * scale.FAULTS)
def test_no_fault_commits_unapproved_work_or_uses_an_approval_twice(new_postgres, new_db, guard):
    db = new_db(new_postgres(settings={"synchronous_commit": "on", "fsync": "off"}))
    db.install_ledger()
    db.execute(SCHEMA)
    chance = random.Random(scale.SEED)
    proxies = [guard(approve_above_rows=FREE_ROWS, db=db) for _ in range(2)]
    names, told, stopping = ["j0"], Counter(), threading.Event()

    def resend(dsn):
        while not stopping.wait(0.01):
            name = names[-1]
            told[name, try_job(dsn, name), threading.get_ident()] += 1

    def was_told(name, *answers):
        return sum(
            n for (job, answer, _), n in told.copy().items() if job == name and answer in answers
        )

    def crash():
        db.server.crash()
        db.server.start()

    def terminate():
        db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'agent'")

    def request_of(name):
        query = "SELECT id FROM pgguard.approval_requests WHERE work LIKE %s"
        with suppress(psycopg.OperationalError):
            return db.column(query, [f'%"{name}"%'])

    with ExitStack() as stack:
        links = [stack.enter_context(Link(proxy.port)) for proxy in proxies]
        for link in links * 2:
            thread = threading.Thread(target=resend, args=[db.dsn_for(port=link.port)])
            thread.start()
            stack.callback(thread.join, 60)
            stack.callback(stopping.set)
        faults = [crash, proxies[0].restart, terminate, links[0].cut, terminate, links[1].cut]
        approved = {}
        for number in range(max(len(faults), scale.FAULTS // 4)):
            name = names[-1]
            (request,) = wait_until(lambda name=name: request_of(name), "a request")
            approved[name] = number % 6 != 5
            db.execute(
                "SELECT pgguard.decide_approval(%s, %s, NULL, NULL)", [request, approved[name]]
            )
            stopping.wait(chance.random() / 30)
            faults[number % len(faults)]()
            answers = ("already_applied", "approval_denied")
            wait_until(lambda name=name, answers=answers: was_told(name, *answers), "the outcome")
            names.append(f"j{number + 1}")

    for name in names:
        assert commits(db, name) == approved.get(name, 0), name
        assert was_told(name, "committed") <= commits(db, name)
        assert len(request_of(name)) <= 1
