"""However many sessions and names there are, what is exported stays bounded."""

import asyncio
import json
from collections import Counter

import pytest

from pgguard.session.record.events import Activity
from pgguard.sql.facts import Kind
from pgguard.telemetry.sessions import MAX_GROUPS, SessionStatus
from support import program, run


async def test_a_closed_session_stays_for_a_minute(rig):
    vitals, _ = rig.open()
    rig.telemetry.session_closed(vitals, "client_closed")
    rig.now += 59
    assert await rig.exported() == [vitals.login.session_id]
    rig.now += 1
    assert await rig.exported() == []


async def test_troubled_sessions_are_exported_before_calm_ones(rig):
    refused, old, fenced = (rig.open()[0] for _ in range(3))
    refused.refusals = 1
    rig.telemetry.session_closed(refused, "client_closed")
    old.transaction_started = rig.now
    fenced.activity = Activity.FENCED
    rig.now += 40
    for _ in range(1200):
        rig.open()

    exported = await rig.exported()
    assert exported[:3] == [vitals.login.session_id for vitals in (old, fenced, refused)]
    assert len(exported) == 1000
    assert await rig.value("pgguard_sessions_omitted") == 203
    assert await rig.value("pgguard_sessions_active") == 1202
    status = json.loads((await rig.get("/status.json"))[1])
    assert [session["session"] for session in status["sessions"]] == exported


async def test_a_flood_of_short_sessions_is_counted_and_does_not_hide_a_troubled_one(rig):
    troubled, _ = rig.open()
    troubled.errors = 1
    rig.telemetry.session_closed(troubled, "client_closed")
    for _ in range(3000):
        rig.telemetry.session_closed(rig.open()[0], "client_closed")

    assert troubled.login.session_id in await rig.exported()
    assert await rig.value("pgguard_sessions_omitted") == 2001
    rig.now += 60
    assert await rig.value("pgguard_sessions_omitted") == 0


async def test_logins_past_the_limit_share_one_label_set_and_are_still_counted(rig):
    for number in range(MAX_GROUPS + 50):
        _, totals = rig.open(user=f"user{number}")
        totals.statements[Kind.READ].value += 1

    active = {s.labels["user"]: s.value for s in await rig.samples("pgguard_sessions_active")}
    assert len(active) == MAX_GROUPS + 1
    assert active["(other)"] == 50
    assert sum(s.value for s in await rig.samples("pgguard_statements_total")) == MAX_GROUPS + 50


@pytest.mark.parametrize(
    ("name", "label"),
    [('a"} 1\nforged{x="\\', 'a"} 1\nforged{x="\\'), ("é" * 9000, "é" * 63), ("a\udcff", "a?")],
    ids=["quotes", "long", "undecodable"],
)
async def test_a_name_stays_one_short_label_value(rig, name, label):
    rig.open(user=name, application_name=name)

    (info,) = await rig.samples("pgguard_session_info")
    assert (info.labels["user"], info.labels["application_name"]) == (label, label)
    status = json.loads((await rig.get("/status.json"))[1])
    assert status["sessions"][0]["agent"]["application_name"] == label


async def test_a_scrape_built_in_many_pieces_is_valid(rig):
    for number in range(450):
        rig.open(user=f'user"{number % 20}\n')

    _, text = await rig.get("/metrics")
    checked = run(program("promtool"), "check", "metrics", input=text)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


@pytest.mark.parametrize("path", ["/metrics", "/status.json"])
async def test_a_report_leaves_most_turns_of_the_loop_to_sessions(rig, path, monkeypatch):
    for _ in range(1000):
        rig.open()
    turn, reads = 0, Counter()
    counted = property(lambda _: reads.update([turn]) or 0)
    monkeypatch.setattr(SessionStatus, "transaction_age", counted)
    monkeypatch.setattr(SessionStatus, "rank", lambda _: 0)  # ranking takes them all, and is quick

    request = asyncio.create_task(rig.get(path))
    while not request.done():
        turn += 1
        await asyncio.sleep(0)
    assert reads.total() >= 1000
    assert max(reads.values()) <= 200
    assert max(reads) - min(reads) > 2 * len(reads)


@pytest.mark.parametrize("path", ["/metrics", "/status.json"])
async def test_sessions_may_come_and_go_while_a_report_is_built(rig, path):
    sessions = [rig.open(user=f"user{number % 50}")[0] for number in range(1000)]
    request = asyncio.create_task(rig.get(path))
    while not request.done():
        rig.telemetry.session_closed(sessions.pop(0), "client_closed")
        sessions.append(rig.open(user=f"user{next(rig.numbers)}")[0])
        await asyncio.sleep(0)

    status, text = request.result()
    assert status == 200
    assert text.count('"connected_at"' if "json" in path else "\npgguard_session_info{") == 1000
