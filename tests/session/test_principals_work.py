"""What the ledger keeps belongs to the principal, and not to the role that it shares."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from drivers.pgbouncer import start_pgbouncer

from pgguard.approvals import requests
from pgguard.cli import agents
from support import wait_until, wire
from support.journal import watch
from support.tenants import PINNED, share
from support.tokens import passfile

NOTE = "INSERT INTO notes (tenant, body) VALUES (pgguard.setting('app.tenant'), 'new')"
KEYED = f"BEGIN /* pgguard key='k' */; {NOTE}; COMMIT"
OUTCOME = "SELECT status FROM pgguard.outcome('k')"
NEW = "SELECT tenant FROM notes WHERE body = 'new' ORDER BY id"


@pytest.fixture
def start(db, guard, issuer, tmp_path):
    """Gives a way to log in, through a transaction pooler. No setting is part of work's scope."""
    port = db.cleanup.enter_context(start_pgbouncer(db.server, "transaction"))

    def start(**keys):
        policy = issuer.policy(**PINNED, scope_settings=[], **keys)
        flags, upstream = passfile(tmp_path, db.server), f"postgresql://127.0.0.1:{port}"
        proxy = guard(policy, flags=flags, upstream=upstream)
        share(db, proxy.policy_file)
        return lambda tenant, sub="ann": wire.dial(
            proxy, password=issuer.token(tenant=tenant, sub=sub)
        )

    return start


def test_keys_and_repeats_are_each_principals_own(db, start):
    dial = start(duplicate_window="1h")
    for who in [("acme",), ("globex",), ("acme", "bob")]:
        client = dial(*who)
        assert client.sql(OUTCOME).value == "not_found"
        client.sql(KEYED).ok()
        assert dial(*who).sql(OUTCOME).value == "committed"
        assert dial(*who).sql(KEYED).rule == "already_applied"
    assert db.connect().execute(OUTCOME).fetchone() == ("not_found",)
    repeat = "BEGIN; INSERT INTO t SELECT coalesce(max(id), 0) + 1 FROM t; COMMIT"
    rules = [dial(tenant).sql(repeat).errors for tenant in ("acme", "globex", "acme")]
    assert [[each.rule for each in errors] for errors in rules] == [[], [], ["already_applied"]]
    assert (db.column(NEW), db.ids()) == (["acme", "globex", "acme"], [1, 2])


def test_a_write_that_sheds_its_principal_is_still_stored_under_it(db, start):
    client = start()("acme")
    db.execute("CREATE VIEW shed AS SELECT length(set_config('pgguard.principal', '', true)) AS n")
    client.each("BEGIN /* pgguard key='k' */", "INSERT INTO t TABLE shed", "COMMIT")
    assert client.sql(OUTCOME).value == "committed"


def test_a_twin_that_the_snapshot_hides_is_looked_up_as_the_same_principal(db, start):
    dial = start(isolation="repeatable read")
    first, second = dial("acme"), dial("acme")
    first.each("BEGIN /* pgguard key='k' */", NOTE)
    with ThreadPoolExecutor() as threads:
        late = threads.submit(second.sql, KEYED)
        wait_until(db.blocked, "the twin to wait")
        first.each("COMMIT")
    assert late.result().rule == "already_applied"
    assert db.column(NEW) == ["acme"]


def test_a_paused_subject_is_stopped_and_no_other(db, start):
    def switch(*arguments):
        return CliRunner().invoke(agents.command, [*arguments, "--dsn", db.admin_dsn]).output

    dial, subject = start(), "zoë's agent"
    writer, other = dial("acme", subject), dial("acme", "bob")
    writer.each("BEGIN", NOTE)
    switch("pause", "--subject", subject, "--note", "looping")
    assert f"The subject {subject} was paused by postgres" in switch("list")
    for client, sql in [
        (writer, "COMMIT"),
        (dial("globex", subject), "TABLE notes"),
        (dial("acme", subject), "VACUUM t"),
    ]:
        error = client.sql(sql).errors[0]
        assert (error.sqlstate, "has paused the subject" in error.message) == ("42501", True)
    other.sql("TABLE notes").ok()
    assert (
        "not an approver" in other.sql("SELECT pgguard.pause_subject('a', true, '')").error.message
    )
    assert db.column(NEW) == []
    switch("resume", "--subject", subject)
    assert "is not paused" in switch("resume", "--subject", subject)
    writer.sql("ROLLBACK")
    writer.each(KEYED, "VACUUM t")


def test_a_request_and_its_approval_are_the_askers_alone(db, start):
    dial = start(approve_tables=["public.t"], journal=True, audit_settings=["app.end_user"])
    watch(db, "t")
    job = ["BEGIN", "SET LOCAL app.end_user = 'zoë'", "INSERT INTO t VALUES (1)", "COMMIT"]
    asker, strangers = dial("acme"), [dial("globex"), dial("acme", "bob")]
    assert asker.sql(*job).rule == "approval_required"
    with db.server.connect(db.name) as approver:
        (request,) = requests.search(approver, limit=9)
        assert (
            request.behalf
            == "subject ann, app.end_user = zoë (the agent's word), app.tenant = acme"
        )
        requests.decide(approver, request.id, True)

    status = f"SELECT count(*) FROM pgguard.approval('{request.id}')"
    work = f"SELECT pgguard.approved_work('{request.id}', '') IS NULL"
    for stranger in strangers:
        assert (stranger.sql(status).value, stranger.sql(work).value) == ("0", "t")
        withdrawal = stranger.sql("BEGIN", f"SELECT pgguard.withdraw('{request.id}')", "COMMIT")
        assert "you have no request" in withdrawal.error.message
        stranger.sql("ROLLBACK")
        assert stranger.sql(*job).rule == "approval_required"
    assert (db.ids(), db.value("SELECT count(*) FROM pgguard.approval_requests")) == ([], 3)

    assert dial("acme").sql(status).value == "1"
    dial("acme").sql(*job).ok()
    assert db.ids() == [1]
    assert db.value("SELECT principal FROM pgguard.journal_transactions") == request.principal
