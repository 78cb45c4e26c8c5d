"""Whom the status page blames, held against pg_blocking_pids."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest
from drivers.pgbouncer import start_pgbouncer
from playwright.sync_api import expect

from support import program, wait_until, wire
from support.postgres import Endpoint
from support.wire import dial

DEBIT = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"
SCHEMA = """
CREATE TABLE jobs AS SELECT generate_series(1, 4) AS id, 0 AS n;
CREATE FUNCTION take(int) RETURNS void LANGUAGE sql AS 'UPDATE jobs SET n = 1 WHERE id = $1';
CREATE TABLE parents (id int PRIMARY KEY);
CREATE TABLE children (parent int REFERENCES parents);
INSERT INTO parents VALUES (1);
CREATE TABLE archive AS SELECT repeat('x', 100000) AS body FROM generate_series(1, 500)
"""
ROWS = """rows => rows.map(row => ({
    state: row.querySelector('.state').innerText,
    pid: row.querySelector('.wide').innerText,
    text: row.querySelector('.sql').textContent,
}))"""


def status(proxy):
    return json.loads(proxy.get("/status.json")[1])


def backends(proxy, count):
    """Those in the lock waits of every server, once there are so many."""

    def listed():
        found = [each for server in status(proxy)["lock_waits"] for each in server["backends"]]
        return len(found) == count and {each["pid"]: each for each in found}

    return wait_until(listed, f"{count} backends")


def probe_flags(db):
    role = db.create_role()
    return ["--probe-dsn", f"user={role} password={db.server.password(role)}"]


def hold(endpoint, *statements, **login):
    client = dial(endpoint, **login)
    for sql in "BEGIN", *statements:
        client.sql(sql).ok()
    return client


def wait(endpoint, sql, **login):
    before = endpoint.db.blocked()
    client = dial(endpoint, **login)
    client.send(wire.Q(f"BEGIN; {sql}"))
    wait_until(lambda: endpoint.db.blocked() > before, "the wait")
    return client


@contextmanager
def running_dump(db, proxy):
    """Its output is not read, so it stays in the middle of a table. Gives its backend's pid."""
    with subprocess.Popen([program("pg_dump"), proxy.dsn], stdout=subprocess.PIPE) as dump:
        try:
            query = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND query LIKE %s"
            yield wait_until(lambda: db.column(query, [db.name, "COPY public.archive%"]))[0]
        finally:
            dump.kill()


def blockers_by_pid(db):
    query = "SELECT pid, pg_blocking_pids(pid) FROM pg_stat_activity WHERE datname = %s"
    return {pid: set(blockers) for pid, blockers in db.rows(query, [db.name]) if blockers}


def blame_on(page):
    """Whom each blocked row waits for, who is marked blocking, and who has a command to end it."""
    rows = page.locator("#sessions tr").evaluate_all(ROWS)
    waits = {
        int(row["pid"]): set(map(int, re.findall(r"\(pid (\d+)\)", row["text"])))
        for row in rows
        if row["state"] == "blocked"
    }
    blocking = {int(row["pid"]) for row in rows if row["state"] == "blocking"}
    to_end = set(map(int, re.findall(r"pg_\w+_backend\((\d+)\)", page.content())))
    return waits, blocking, to_end


@pytest.mark.parametrize("login", ["probe", "approvals", None])
def test_the_page_blames_as_postgres_does_and_with_no_login_blames_nobody(db, guard, page, login):
    db.execute(SCHEMA)
    monitor = ["--approvals-dsn", db.dsn_for(db.create_role("IN ROLE pg_monitor"))]
    flags = {"probe": probe_flags(db), "approvals": monitor, None: []}[login]
    proxy = guard(flags=flags, private=True)
    with running_dump(db, proxy) as backup:
        bystander = hold(proxy, "UPDATE jobs SET n = 1 WHERE id = 4")
        holders = [
            hold(proxy, "SELECT take(1)"),
            hold(proxy, "INSERT INTO children VALUES (1)"),
            hold(proxy, *21 * ["SELECT 1"], "SELECT FROM jobs WHERE id = 2 FOR UPDATE", "SELECT 2"),
            hold(db, "UPDATE jobs SET n = 8675309 WHERE id = 3", application_name="psql"),
        ]
        for number in 1, 2, 3, 3:
            wait(proxy, f"UPDATE jobs SET n = 2 WHERE id = {number}")
        wait(proxy, "DELETE FROM parents WHERE id = 1")
        wait(db, "UPDATE jobs SET n = 8675309 WHERE id = 1")
        roots = {holder.pid for holder in holders}
        page.goto(proxy.metrics_url)
        rows = page.locator("#sessions tr")

        if login is None:
            expect(rows.filter(has_text="still running")).to_have_count(6)  # with the backup
            assert blame_on(page) == ({}, set(), set())
            expect(page.locator("#lock-notes")).to_contain_text("--probe-dsn")
            facts = {
                (each["blocked_by"], each["likely_blocks"]) for each in status(proxy)["sessions"]
            }
            assert facts == {(None, 0)}
            return
        expect(rows.filter(has_text="Waits for").filter(has_text="(pid ")).to_have_count(6)
        assert blame_on(page) == (blockers_by_pid(db), roots, roots)
        expect(rows.filter(has_text="psql").first).to_contain_text("Blocks 2 sessions.")
        expect(page.locator("#lock-notes")).to_be_hidden()
        document = status(proxy)
        assert "8675309" not in json.dumps(document)
        sessions = {each["backend_pid"]: each for each in document["sessions"]}
        for pid, session in sessions.items():
            assert set(session["blocked_by"]) == blockers_by_pid(db).get(pid, set())
        assert sessions[holders[0].pid]["likely_blocks"] == 2
        behind = {each["likely_blocked_by"] for each in sessions.values()}
        assert sessions[holders[0].pid]["session"] in behind
        assert sessions[bystander.pid]["concern"] == "holding"

        if login == "probe":  # now the backup is in the way, and still gets no command
            wait(proxy, "ALTER TABLE accounts ADD x int")
            wait(proxy, "TABLE accounts")
            expect(rows.filter(has_text="Waits for").filter(has_text="(pid ")).to_have_count(8)
            assert blame_on(page) == (blockers_by_pid(db), roots | {backup}, roots)
            expect(rows.filter(has_text="it is a backup")).to_contain_text("Blocks 2 sessions.")


def test_a_prepared_transaction_is_named_and_gets_no_command(db, guard, page):
    proxy = guard(flags=probe_flags(db))
    hold(db, DEBIT, f"PREPARE TRANSACTION '{db.name}'")
    wait(proxy, DEBIT)
    page.goto(proxy.metrics_url)
    expect(page.locator("#sessions tr").first).to_contain_text("pg_prepared_xacts")
    expect(page.locator("#sessions")).to_contain_text("Waits for a prepared transaction.")
    assert "pg_terminate_backend" not in page.content()


def test_each_server_is_asked_once_and_one_that_hangs_hides_no_other(
    db, new_db, new_postgres, guard
):
    other = new_db(new_postgres())
    role = db.create_role()
    password = db.server.password(role)
    other.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{password}'")
    policy = f"""version = 1
        [[profile]]
        name = "other"
        databases = ["{other.name}"]
        upstream = "{other.server.url}"
        [[profile]]
        name = "rest"
    """
    flags = ["--probe-dsn", f"user={role} password={password}"]
    flags += ["--approvals-dsn", db.dsn_for(role).replace("127.0.0.1", "localhost")]
    proxy = guard(policy, flags=flags)
    there = Endpoint(other, proxy.port)
    holders = [hold(proxy, DEBIT), hold(there, DEBIT)]
    waiters = [wait(proxy, DEBIT), wait(there, DEBIT)]
    found = backends(proxy, 4)
    assert [found[each.pid]["blocked_by"] for each in waiters] == [[each.pid] for each in holders]
    assert all(each["session"] for each in found.values())
    assert len(status(proxy)["lock_waits"]) == 2

    postmaster = int(other.value("SELECT pg_read_file('postmaster.pid')").split()[0])
    os.kill(postmaster, signal.SIGSTOP)
    try:
        assert backends(proxy, 2).keys() == {holders[0].pid, waiters[0].pid}
        sessions = {each["backend_pid"]: each for each in status(proxy)["sessions"]}
        assert [sessions[each.pid]["blocked_by"] for each in waiters] == [[holders[0].pid], None]
    finally:
        os.kill(postmaster, signal.SIGCONT)


def test_behind_a_pooler_the_real_backends_are_blamed_and_no_session_is(db, guard):
    with start_pgbouncer(db.server, "transaction") as port:
        flags = ["--probe-dsn", f"user=agent password={db.password} dbname={db.name}"]
        proxy = guard(upstream=f"postgresql://127.0.0.1:{port}", flags=flags)
        hold(proxy, DEBIT, application_name="holder")
        wait(proxy, DEBIT)
        for _ in range(3):
            proxy.connect()
        found = backends(proxy, 2)
        ((waiter, (holder,)),) = blockers_by_pid(db).items()
        assert found[waiter]["blocked_by"] == [holder]
        assert (found[holder]["application_name"], found[holder]["blocks"]) == ("holder", 1)
        sessions = status(proxy)["sessions"]
        assert {each["concern"] for each in sessions} <= {"holding", "waiting", None}
        # One made-up pid in a thousand looks real.
        assert [each["backend_pid"] for each in sessions].count(None) >= 4


def test_a_login_that_fails_is_reported_once_and_only_when_the_status_is_read(db, guard):
    proxy = guard(flags=["--probe-dsn", "user=agent password=8675309"])
    proxy.connect()
    assert proxy.events("lock_waits_unreadable") == []  # nobody has read the status yet
    for _ in range(3):
        document = wait_until(lambda: "failed" in str(found := status(proxy)) and found)
    assert "password authentication failed" in document["lock_waits"][0]["error"]
    assert document["sessions"][0]["blocked_by"] is None
    assert len(wait_until(lambda: proxy.events("lock_waits_unreadable"))) == 1
    assert "8675309" not in json.dumps(document) + proxy.log()
