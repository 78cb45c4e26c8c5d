import re

import psycopg
import pytest

from pgguard.proxy.upstream import Upstream
from pgguard.telemetry.approvals import Backlog
from support import ROOT, wait_until


def work(agent, db):
    """Eight statements: one commit of two rows, one refusal and one failed transaction."""
    for sql in ("SELECT 1", "BEGIN", "INSERT INTO t VALUES (1), (2)", "COMMIT"):
        agent.execute(sql)
    with pytest.raises(psycopg.Error, match="write_outside_transaction"):
        agent.execute("INSERT INTO t VALUES (3)")
    agent.execute("BEGIN")
    with pytest.raises(psycopg.errors.UndefinedColumn):
        agent.execute("SELECT missing FROM t")
    wait_until(lambda: db.sessions() == ["idle", "idle"], "pgguard's rollback")
    agent.execute("ROLLBACK")


def test_a_session_that_has_just_closed_is_visible_with_its_own_counts(db, guard):
    proxy = guard()
    bystander, agent = proxy.connect(), proxy.connect(application_name="brief")
    session = agent.info.parameter_status("pgguard.session")
    bystander.execute("SELECT 1")
    work(agent, db)
    agent.close()

    wait_until(lambda: proxy.metric("pgguard_session_state", session=session, state="closed"))
    counts = {
        name: proxy.metric(f"pgguard_session_{name}_total", session=session)
        for name in ("statements", "refusals", "errors", "recoveries", "rows_changed")
    }
    assert counts == {
        "statements": 8,
        "refusals": 1,
        "errors": 1,
        "recoveries": 1,
        "rows_changed": 2,
    }
    who = {"profile": "agents", "user": "agent", "database": db.name}
    assert proxy.metric("pgguard_session_info", session=session, application_name="brief", **who)

    assert proxy.metric("pgguard_sessions_active", **who) == 1
    assert proxy.metric("pgguard_statements_total", **who) == 9
    assert proxy.metric("pgguard_request_duration_seconds_count", **who) == 9
    assert proxy.metric("pgguard_refusals_total", rule="write_outside_transaction", **who) == 1
    assert proxy.metric("pgguard_errors_total", next="fix", **who) == 1
    assert proxy.metric("pgguard_recoveries_total", result="rolled_back", **who) == 1
    assert proxy.metric("pgguard_transactions_total", outcome="committed", **who) >= 1
    assert db.ids() == [1, 2]


def test_observe_mode_counts_under_its_own_label(db, guard):
    proxy = guard(mode="observe")
    proxy.connect().execute("INSERT INTO t VALUES (1)")

    assert proxy.metric("pgguard_refusals_total", mode="observe") == 1
    assert proxy.metric("pgguard_refusals_total", mode="enforce") == 0
    assert db.ids() == [1]


def test_a_failed_login_creates_no_label_value(guard):
    proxy = guard()
    before = proxy.metric("pgguard_connections_rejected_total")
    with pytest.raises(psycopg.OperationalError):
        proxy.connect("intruder", password="wrong", application_name="intruder")

    wait_until(lambda: proxy.metric("pgguard_connections_rejected_total") > before)
    assert "intruder" not in proxy.get("/metrics")[1] + proxy.get("/status.json")[1]


async def test_the_reference_lists_exactly_what_is_exported(rig):
    rig.telemetry.upstreams_checked([Upstream("postgresql://db").health(True)], [])
    rig.approvals.backlogs["app"] = Backlog(1, 60.0)
    rig.approvals.passfile = ("passfile", True)
    rig.approvals.logins["agent", "app"] = True
    rig.open()
    _, text = await rig.get("/metrics")
    exported = {}
    for name, kind in re.findall(r"^# TYPE (pgguard_\w+) (\w+)", text, re.MULTILINE):
        sample = (await rig.samples(f"{name}_sum" if kind == "histogram" else name))[0]
        exported[name] = (kind, set(sample.labels))

    documented = {}
    for section in (ROOT / "docs/metrics.md").read_text().split("\n## "):
        shared = re.findall(r"`(\w+)`", section.partition("\n")[0])
        for name, kind, labels in re.findall(r"\| `(pgguard_\w+)` \| (\w+) \|(.*?)\|", section):
            documented[name] = (kind, {*shared, *re.findall(r"`(\w+)`", labels)})
    assert documented == exported
