"""Under writer.toml and with the agent's password, the proxy itself runs approved work."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import psycopg
import pytest

from pgguard.approvals import requests
from support import ROOT, pgguard, psql, wait_until
from support.approvals import Desk, request_in
from support.journal import undo, watch
from support.receiver import forget_http_proxies, receiving
from support.tenants import PINNED, share
from support.tokens import passfile
from support.wire import dial

WRITER = (ROOT / "config/writer.toml").read_text()
ROWS = 1200
BUMP = "UPDATE items SET n = n + 1 WHERE id > 0"
ITSELF = "pgguard runs it itself, so do not send it again"


@pytest.fixture
def desk(db):
    desk = Desk(db, ROWS)
    watch(db)
    return desk


@pytest.fixture
def login(db, tmp_path):
    """The flags for a passfile that names the agent and this database."""
    path = tmp_path / "named"
    path.write_text(f"*:*:{db.name}:agent:{db.server.password('agent')}\n")
    path.chmod(0o600)
    return ["--passfile", path]


@pytest.fixture
def receiver(monkeypatch):
    forget_http_proxies(monkeypatch)
    with receiving() as server:
        yield server


def endings(receiver):
    bodies = [json.loads(body) for _, body in receiver.received]
    return [each for each in bodies if each["type"] != "approval.requested"]


def refusal(proxy, job, **parameters):
    """`job` is SQL, or a function of the connection."""
    with proxy.connect(autocommit=False, **parameters) as connection:
        with pytest.raises(psycopg.Error) as raised:  # noqa: PT012
            job(connection) if callable(job) else connection.execute(job)
            connection.commit()
        connection.rollback()
    return raised.value.diag.message_primary


def hold(proxy, job, **parameters):
    message = refusal(proxy, job, **parameters)
    assert ITSELF in message
    return request_in(message)


def ended(desk, request):
    wait_until(lambda: desk.find(request).status != "approved", f"the end of {request}")
    return desk.find(request)


def test_work_held_in_psql_is_applied_announced_and_undone(db, desk, guard, login, receiver):
    flags = [*login, "--webhook", receiver.url, "--console-url", "https://console.test"]
    proxy = guard(WRITER, flags=flags)
    said = psql(
        proxy.dsn, "-c", f"BEGIN; /* pgguard reason='Ann's ticket' */ {BUMP}; COMMIT"
    ).stderr
    request = request_in(said)
    assert ITSELF in said
    assert f"<https://console.test/requests/{request}?database={db.name}>" in said
    assert ITSELF in refusal(proxy, BUMP)
    assert (desk.find(request).applier, desk.find(request).reason) == ("pgguard", "Ann's ticket")

    assert (
        "pgguard runs it now"
        in pgguard("approvals", "approve", "--dsn", db.admin_dsn, request).stdout
    )
    found = ended(desk, request)
    assert (found.status, desk.total()) == ("applied", ROWS)
    wait_until(lambda: endings(receiver))
    [ending] = endings(receiver)
    assert (ending["type"], ending["receipt_id"]) == ("approval.applied", found.receipt_id)
    assert proxy.metric("pgguard_approvals_applied_total") == 1
    assert proxy.metric("pgguard_apply_login_up", user="agent", database=db.name) == 1
    assert "pgguard[already_applied]" in refusal(proxy, BUMP)
    assert db.value("SELECT login FROM pgguard.journal_transactions") == "agent"
    undo(db, found.receipt_id)
    assert desk.total() == 0
    wait_until(lambda: not db.sessions(), "that no connection is kept")


def test_a_replay_has_the_scope_settings_values_and_key_of_the_original(db, desk, guard, login):
    deputy = db.create_role()
    db.execute(f"""
        CREATE SCHEMA "Shop"; GRANT {deputy} TO agent;
        CREATE TABLE "Shop".p (id int PRIMARY KEY);
        CREATE TABLE "Shop".items (
            id int PRIMARY KEY, p int REFERENCES "Shop".p DEFERRABLE, day date, updated_at date,
            who text DEFAULT concat_ws(' ', current_user, current_setting('app.tenant', true),
                current_setting('application_name'), current_setting('transaction_isolation')));
        GRANT ALL ON SCHEMA "Shop" TO {deputy}; GRANT ALL ON "Shop".items, "Shop".p TO {deputy}
    """)
    proxy = guard(WRITER, flags=login)

    def job(connection):
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute(f"""
            SET LOCAL pgguard.key = 'import'; SET ROLE {deputy}; SET search_path = "Shop";
            SET LOCAL app.tenant = 'é'; SET CONSTRAINTS ALL DEFERRED""")
        insert = "INSERT INTO items (id, p, day) SELECT generate_series(1, %s), %s, '02/01/2020' --"
        connection.execute(insert, [ROWS, 7])
        connection.execute("UPDATE items SET updated_at = %s WHERE id = 1", [date(2021, 3, 4)])
        connection.execute("PREPARE more AS INSERT INTO p VALUES ($1)")
        connection.execute("EXECUTE more(5); EXECUTE more(6)")
        with connection.cursor().copy("COPY p FROM STDIN") as copy:
            copy.write_row([7])

    how = {"options": "-c DateStyle=ISO,DMY", "application_name": "importer"}
    request = hold(proxy, job, **how)
    desk.approve(request)
    assert ended(desk, request).failure is None
    who = f"{deputy} é importer repeatable read"
    rows = db.rows('SELECT day, who, count(*), max(updated_at) FROM "Shop".items GROUP BY 1, 2')
    assert rows == [(date(2020, 1, 2), who, ROWS, date(2021, 3, 4))]
    assert db.column('SELECT id FROM "Shop".p ORDER BY 1') == [5, 6, 7]
    assert "It is done" in refusal(proxy, job, **how)


def test_work_that_a_replay_would_not_repeat_is_left_to_the_agent(db, desk, guard, login):
    proxy = guard(WRITER, flags=login)

    def from_a_temporary_table(connection):
        connection.execute("CREATE TEMP TABLE chosen AS SELECT id FROM items")
        connection.commit()
        connection.execute("UPDATE items SET n = 1 FROM chosen WHERE chosen.id = items.id")

    def from_a_long_copy(connection):
        with connection.cursor().copy("COPY items (id, note) FROM STDIN") as copy:
            copy.write("".join(f"{-id_}\t{'x' * 99}\n" for id_ in range(1, ROWS)))

    changing = (
        f"{BUMP}; SET TimeZone = 'Asia/Tokyo'; UPDATE items SET at = '2020-01-01' WHERE id = 1"
    )
    for job in (from_a_temporary_table, from_a_long_copy, changing):
        message = refusal(proxy, job)
        assert "run the job again" in message
        assert ITSELF not in message
        assert desk.find(request_in(message)).applier == "agent"

    own = "CREATE TEMP TABLE own AS SELECT id FROM items;"
    own += "DELETE FROM items USING own WHERE own.id = items.id"
    desk.approve(request := hold(proxy, own))
    assert ended(desk, request).status == "applied"


def test_a_failure_is_recorded_announced_and_can_be_tried_again(db, desk, guard, login, receiver):
    proxy = guard(WRITER, flags=[*login, "--webhook", receiver.url])
    request = hold(proxy, BUMP)
    db.execute("ALTER TABLE items ADD CONSTRAINT frozen CHECK (n = 0)")
    desk.approve(request)
    found = ended(desk, request)
    assert found.status == "failed"
    assert 'violates check constraint "frozen"' in found.failure
    assert dial(proxy).sql(f"SELECT note FROM pgguard.approval('{request}')").value == found.failure
    wait_until(lambda: endings(receiver))
    assert endings(receiver)[0]["cause"] == "23514 CheckViolation"
    assert proxy.metric("pgguard_apply_failures_total") == 1

    db.execute("ALTER TABLE items DROP CONSTRAINT frozen")
    assert pgguard("approvals", "retry", "--dsn", db.admin_dsn, request).returncode == 0
    assert (ended(desk, request).status, desk.total()) == ("applied", ROWS)


def test_work_that_now_goes_further_or_that_the_policy_forbids_fails(db, desk, guard, login):
    proxy = guard(WRITER, flags=login)
    request = hold(proxy, f"/* pgguard key='k' reason='why' */ {BUMP}")
    db.execute("INSERT INTO items VALUES (5000, 0)")
    desk.approve(request)
    found = ended(desk, request)
    successor = desk.find(found.replaced_by)
    assert (found.status, desk.total()) == ("failed", 0)
    assert successor.id in found.failure
    assert (successor.status, successor.applier, successor.reason) == ("pending", "pgguard", "why")

    proxy.reload(WRITER + "max_rows_changed = 10\n")
    desk.approve(successor.id)
    assert "too_many_rows" in ended(desk, successor.id).failure
    assert desk.total() == 0


@pytest.mark.parametrize("key", ["", "/* pgguard key='once' */"])
def test_replicas_killed_while_they_apply_and_a_resend_commit_once(db, desk, guard, login, key):
    replicas = [guard(WRITER, flags=login) for _ in range(2)]
    front = guard(WRITER)
    request = hold(replicas[0], key + BUMP)
    waiting = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query ~ 'n \\+ 1'"
    )
    claims = "SELECT claims FROM pgguard.approval_progress"

    def resend():
        return dial(front).sql(f"BEGIN; {key}{BUMP}; COMMIT")

    with db.server.connect(db.name) as holder, ThreadPoolExecutor() as pool:
        holder.execute(f"BEGIN; SELECT FROM items WHERE id = {ROWS // 2} FOR UPDATE")
        desk.approve(request)
        wait_until(lambda: db.value(waiting) == 1)
        assert db.value(claims) == 1
        for replica in replicas:
            replica.kill()
        replicas[0].process.start()
        wait_until(lambda: db.value(claims) == 2)
        resending = pool.submit(resend)
        wait_until(lambda: db.blocked() >= 2)
        holder.execute("ROLLBACK")
        reply = resending.result()
    assert ended(desk, request).status == "applied"
    assert reply.error is None or "pgguard[already_applied]" in reply.message
    wait_until(lambda: replicas[0].metric("pgguard_approvals_applied_total") == 1)
    assert desk.total() == ROWS
    assert [each.id for each in desk.all()] == [request]


def test_a_late_resend_of_work_that_cannot_compound_asks_nobody(db, desk, guard, login):
    proxy = guard(WRITER, flags=login)
    job = "UPDATE items SET note = 'closed' WHERE id > 0"
    desk.approve(request := hold(proxy, job))
    assert ended(desk, request).status == "applied"
    reply = dial(proxy).sql(f"BEGIN; {job}; COMMIT")
    assert reply.error is None or "pgguard[already_applied]" in reply.message
    assert [each.id for each in desk.all()] == [request]


def test_of_an_approval_of_batches_only_the_first_is_applied(db, desk, guard, login):
    proxy = guard(WRITER, flags=login)
    request = hold(proxy, BUMP)
    requests.decide(desk.connection, request, True, batches_up_to=10 * ROWS)
    wait_until(lambda: proxy.metric("pgguard_approvals_applied_total") == 1)
    assert not db.value("SELECT is_due FROM pgguard.approval_progress")
    again = pgguard("approvals", "apply", "--dsn", proxy.dsn, request)
    assert "Already applied" in again.stdout
    assert desk.total() == ROWS


@pytest.mark.parametrize("fault", ["permissions", "password"])
def test_a_bad_passfile_is_named_and_the_agent_is_told_to_resend(db, desk, guard, login, fault):
    path = login[1]
    good = path.read_text()
    if fault == "permissions":
        path.chmod(0o644)
    else:
        path.write_text(good.replace("\n", "wrong\n"))
    proxy = guard(WRITER, flags=login)
    event, metric = {
        "permissions": ("passfile_ignored", "pgguard_passfile_usable"),
        "password": ("apply_login_failed", "pgguard_apply_login_up"),
    }[fault]
    [report] = proxy.events(event)
    assert report["file"] == str(path)
    assert fault in report["cause"]
    assert db.server.password("agent") not in proxy.log()
    assert [sample.value for sample in proxy.metrics(metric)] == [0]
    message = refusal(proxy, BUMP)
    assert "send the same work again" in message
    assert desk.find(request_in(message)).applier == "agent"

    path.write_text(good)
    path.chmod(0o600)
    proxy.reload(WRITER)
    wait_until(lambda: proxy.metric("pgguard_apply_login_up") == 1)
    assert ITSELF not in refusal(proxy, BUMP)
    hold(proxy, "DELETE FROM items WHERE id > 0")


def test_applying_by_hand_takes_the_agents_login_and_a_proxy(db, desk, guard, receiver):
    proxy = guard(WRITER, flags=["--webhook", receiver.url])
    request = request_in(refusal(proxy, BUMP))

    def apply(dsn=proxy.dsn):
        done = pgguard("approvals", "apply", "--dsn", dsn, request)
        return done.returncode, done.stdout + done.stderr

    assert apply() == (1, f"Error: {request}: it is pending, and only approved work is run\n")
    desk.approve(request)
    assert apply(db.dsn)[0] == 2
    assert "made no such request" in apply(proxy.dsn_for(db.create_role("SUPERUSER")))[1]
    db.execute("ALTER TABLE items ADD CONSTRAINT frozen CHECK (n = 0)")
    assert apply()[0] == 1
    assert "frozen" in desk.find(request).failure
    db.execute("ALTER TABLE items DROP CONSTRAINT frozen")
    assert apply() == (0, f"Applied {request}, with the receipt {desk.find(request).receipt_id}.\n")
    assert desk.total() == ROWS
    wait_until(lambda: len(endings(receiver)) == 2)
    assert [each["type"] for each in endings(receiver)] == ["approval.failed", "approval.applied"]


@pytest.mark.parametrize("keys", ["", "require_key = true\nisolation = 'serializable'\n"])
def test_an_agent_withdraws_through_the_proxy(db, desk, guard, connect, keys):
    proxy = guard(WRITER + keys)
    client = connect(proxy)
    for before, after in [((), ()), (("BEGIN",), ("COMMIT",))]:
        request = request_in(refusal(proxy, f"/* pgguard key='k' */ {BUMP}"))
        desk.approve(request)
        for sql in (*before, f"SELECT pgguard.withdraw('{request}')", *after):
            client.sql(sql).ok()
        assert desk.find(request).status == "withdrawn"
    replay = (
        f"/* pgguard applies='{request}' */ /* pgguard key='k' */ DELETE FROM items WHERE id = 1"
    )
    assert "that approval is used, has ended" in refusal(proxy, replay)
    with pytest.raises(psycopg.Error, match="Only pgguard itself"):
        proxy.connect().execute("SELECT * FROM pgguard.claim_request(%s, %s)", ["mine", 60.0])


def test_each_tenants_work_is_applied_as_that_tenant(db, guard, issuer, tmp_path):
    policy = issuer.policy(**PINNED, approve_tables=["public.notes"], apply_approved=True)
    proxy = guard(policy, flags=passfile(tmp_path, db.server))
    desk = Desk(db)
    share(db, proxy.policy_file)
    proxy.reload(policy)  # it looks for the new ledger at once
    job = "UPDATE notes SET body = 'by ' || pgguard.setting('app.tenant') WHERE true"
    tokens = {tenant: issuer.token(tenant=tenant) for tenant in ("acme", "globex")}
    acme, globex = [hold(proxy, job, password=token) for token in tokens.values()]
    other = dial(proxy, password=tokens["globex"])
    assert other.sql(f"SELECT pgguard.approved_work('{acme}', '') IS NULL").value == "t"
    assert "no request" in other.sql(f"SELECT pgguard.withdraw('{acme}')").message

    desk.approve(acme)
    assert ended(desk, acme).status == "applied"
    assert db.column("SELECT body FROM notes ORDER BY id") == ["by acme", "secret of globex"]

    proxy.reload(policy.replace("app.tenant", "app.customer"))
    desk.approve(globex)
    assert "the policy has changed" in ended(desk, globex).failure
