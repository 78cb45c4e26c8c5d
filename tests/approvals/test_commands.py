"""`pgguard approvers`, `approvals` and `agents`."""

import json

import psycopg
import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from support import wait_until
from support.approvals import sample_of, work_of


def run(dsn, group, command, *arguments, status=0):
    result = CliRunner().invoke(main, [group, command, "--dsn", dsn, *map(str, arguments)])
    assert result.exit_code == status, result.output or result.exception
    return result.output


def test_a_request_is_listed_read_and_decided(db, asker):
    role = db.create_role("IN ROLE pg_read_all_data")
    dsn = db.dsn_for(role)
    agent = asker(application_name="billing")
    sql = "UPDATE accounts\nSET balance = $1 -- \x1b[2J\u202e"
    change = ({"id": "1", "balance": "500"}, {"id": "1", "balance": "0"})
    request = agent.request(
        work_of(([sql], [{"type": 23, "hex": "00000000"}])),
        sample=[sample_of("public.accounts", change)],
    )
    assert f"pgguard approvers add {role}" in run(dsn, "approvals", "list", status=1)
    assert "no role" in run(db.admin_dsn, "approvers", "add", "nobody", status=1)
    run(db.admin_dsn, "approvers", "add", role)
    assert role in run(dsn, "approvers", "list")

    assert "Update 2,500 rows in public.t" in run(dsn, "approvals", "list")
    shown = run(dsn, "approvals", "show", request)
    for part in ["agent (billing)", "\\x1b[2J\\u202e", "$1 = '0'", "balance: '500' -> '0'"]:
        assert part in shown
    run(dsn, "approvals", "deny", request, "--note", "wrong account")
    assert agent.status(request) == ("denied", "wrong account")
    assert f"{role} has already denied" in run(dsn, "approvals", "approve", request, status=1)
    assert json.loads(run(dsn, "approvals", "list", "--json")) == []
    record = json.loads(run(dsn, "approvals", "show", request, "--json"))
    assert (record["decided_by"], record["writes"][0]["sql"][0]["text"]) == (role, sql)

    second = agent.request()
    run(dsn, "approvals", "approve", second, "--up-to", 3000)
    assert agent.ask(changes={"public.t": {"update": 3000}})[0] == "approved"
    run(db.admin_dsn, "approvers", "remove", role)
    run(dsn, "approvals", "show", request, status=1)


def test_a_database_without_a_ledger_says_how_to_get_one(db):
    assert "pgguard ledger install" in run(db.admin_dsn, "approvals", "list", status=1)
    assert "secret" not in run("secret", "approvals", "list", status=2)


def test_sessions_show_who_blocks_whom_and_one_can_be_killed(db, approver):
    me, dsn = approver.info.user, db.dsn_for(approver.info.user)
    holder, waiter = db.connect(), db.connect()
    holder.execute("BEGIN; INSERT INTO t VALUES (1)")
    waiter.pgconn.send_query(b"INSERT INTO t VALUES (1), (2)")
    wait_until(db.blocked)
    pid = holder.info.backend_pid
    sessions = json.loads(run(dsn, "agents", "list", "--json"))["sessions"]
    assert [(s["pid"], s["blocked_by"]) for s in sessions if s["blocked_by"]] == [
        (waiter.info.backend_pid, [pid])
    ]
    assert "pg_read_all_stats" in run(dsn, "agents", "list")

    refusal = run(dsn, "agents", "kill", "agent", "--pid", pid, status=1)
    db.execute(refusal.partition("can run: ")[2])
    run(dsn, "agents", "kill", "agent", "--pid", pid)
    wait_until(lambda: db.ids() == [1, 2])
    assert db.rows("SELECT action, done_by FROM pgguard.agent_actions") == [("kill", me)]


def test_a_paused_role_is_kept_out_until_it_is_resumed(db, guard, new_approver):
    role = db.create_role("IN ROLE agent")
    dsn = db.dsn_for(new_approver("IN ROLE pg_signal_backend").info.user)
    proxy = guard()
    proxy.connect(role).execute("BEGIN; INSERT INTO t VALUES (1)")
    refusal = run(dsn, "agents", "pause", role, status=1)
    assert db.sessions(role) == ["idle in transaction"]
    db.execute(refusal.partition("can run: ")[2])

    assert "ended 1 session" in run(dsn, "agents", "pause", role, "--note", "looping")
    assert db.sessions(role) == db.ids() == []
    for endpoint in (proxy, db):
        with pytest.raises(psycopg.OperationalError, match="not permitted to log in"):
            endpoint.connect(role)
    assert "looping" in run(dsn, "agents", "list")
    assert "not paused" in run(dsn, "agents", "resume", "pg_monitor", status=1)
    run(dsn, "agents", "resume", role)
    proxy.connect(role).execute("SELECT 1")
    assert json.loads(run(dsn, "agents", "list", "--json"))["paused"] == []


def test_a_role_cannot_hold_off_its_pause(db, asker):
    role = db.create_role()
    db.connect(role).execute(f"BEGIN; ALTER ROLE {role} PASSWORD 'other'")
    run(db.admin_dsn, "agents", "pause", role)
    assert db.sessions(role) == []
