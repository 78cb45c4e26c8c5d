"""Large and destructive requests, as they read in Chromium and on the command line."""

import json

import psycopg
import pytest
from click.testing import CliRunner
from console.browsing import press, refresh, sign_in
from playwright.sync_api import expect

from pgguard.approvals import requests
from pgguard.cli.main import main
from pgguard.undo import history, runner
from support import journal, wait_until
from support.approvals import request_in
from support.receiver import forget_http_proxies, receiving

FILLERS = [f"field_{number}" for number in range(34)]
CUSTOMERS = f"""
    CREATE TABLE customers (
        id int PRIMARY KEY, name text, tier text, credit numeric(12, 2), notes text, prefs jsonb,
        {", ".join(f"{name} text DEFAULT 'value of {name}'" for name in FILLERS)}
    );
    INSERT INTO customers SELECT n, 'Customer ' || n, 'basic', 100 + n,
        repeat('Called about an invoice. ', 28) || 'Never refund.',
        jsonb_build_object('about', repeat('x', 300), 'limits', '{{"daily": 100}}'::jsonb)
    FROM generate_series(1, 400) AS n
"""


@pytest.fixture
def customers(db, site):
    db.connect().execute(CUSTOMERS)
    journal.watch(db)


@pytest.fixture
def agent(guard, customers):
    return guard(approve_above_rows=2, journal=True).connect()


def held(agent, *statements):
    """Each is its text, or that and its parameters."""
    with pytest.raises(psycopg.Error) as caught, agent.transaction():  # noqa: PT012
        for each in statements:
            agent.execute(*([each] if isinstance(each, str) else each))
    return request_in(str(caught.value))


def command(db, site, *arguments):
    result = CliRunner().invoke(main, [*arguments, "--dsn", db.dsn_for(site.role)])
    assert result.exit_code == 0, result.output or result.exception
    return result.output


def test_a_change_is_marked_at_the_end_of_a_long_value_and_inside_json(db, page, site, agent):
    request = held(
        agent,
        "UPDATE customers SET tier = 'gold', notes = replace(notes, 'Never', 'Always'),"
        " prefs = jsonb_set(prefs, '{limits,daily}', '9000') WHERE id <= 3",
    )
    sign_in(page, site, f"/requests/{request}")
    row = page.locator("#samples .row").first
    expect(row.locator("dt")).to_have_text(["tier", "notes", "prefs"])
    expect(row.locator("mark")).to_have_text(["Never", "Always"])
    expect(row.locator(".change").last).to_have_text(".limits.daily 100becomes9000")
    expect(page.locator("#summary mark")).to_have_text(["Never", "Always"])
    shown = command(db, site, "approvals", "show", request)
    for part in ["[-Never-] refund.", "{+Always+} refund.", "prefs: .limits.daily 100 -> 9000"]:
        assert part in shown
    record = json.loads(command(db, site, "approvals", "show", request, "--json"))
    assert [each["column"] for each in record["samples"][0]["summary"]] == [
        "tier",
        "notes",
        "prefs",
    ]


@pytest.mark.parametrize("as_an_orm", [True, False])
def test_an_outlier_the_deletes_and_the_buttons_are_within_two_screens_of_a_phone(
    db, page, site, agent, as_an_orm
):
    every_column = "".join(f"{name} = %s, " for name in FILLERS)
    updates = []
    for n in range(1, 301):
        credit = 99999 if n == 217 else round((100 + n) * 1.05, 2)
        values = [*(f"value of {name}" for name in FILLERS), "silver", credit, n]
        updates.append(
            (f"UPDATE customers SET {every_column} tier = %s, credit = %s WHERE id = %s", values)
            if as_an_orm
            else f"UPDATE customers SET tier = 'silver', credit = {credit} WHERE id = {n}"
        )
    deletes = [f"DELETE FROM customers WHERE id = {n}" for n in range(391, 396)]
    request = held(agent, *updates, *deletes)

    sign_in(page, site, f"/requests/{request}")
    headline = "Delete 5 rows in public.customers, and update 300 rows in public.customers"
    expect(page.locator("h1")).to_have_text(headline)
    outlier, deleted = page.locator("#rare .line"), page.locator(".gone .key")
    expect(outlier).to_contain_text(["id 217"])
    expect(outlier.locator("del, ins")).to_have_text(["317.00", "99999.00"])
    expect(deleted).to_have_text([f"id {n}" for n in range(391, 396)])
    expect(page.locator("#summary")).to_contain_text("credit rises by 5%")
    screen = page.viewport_size["height"] - page.locator(".top nav").bounding_box()["height"]
    for each in (outlier, deleted.last, page.get_by_role("button", name="Approve")):
        box = each.bounding_box()
        assert box["y"] + box["height"] <= 2 * screen
    assert page.evaluate("document.documentElement.scrollHeight") < 6 * screen
    expect(page.locator("pre:visible").last).to_contain_text("DELETE FROM customers")
    expect(page.locator("#samples .action:visible")).to_contain_text(["delete", "update"])

    shown = command(db, site, "approvals", "show", request)
    top = "\n".join(shown.splitlines()[:12])
    assert headline in top
    assert "credit changes in 1 of 300 updates (id 217: '317.00' -> '99999.00')" in top
    if as_an_orm:
        expect(page.locator("th")).to_contain_text(["credit $36", "id $37", "field_0 $1"])
        assert "tier $35 = 'silver'" in shown


@pytest.mark.parametrize("is_copied", [True, False])
def test_what_is_destroyed_is_counted_with_whether_it_can_come_back(
    db, page, site, customers, guard, monkeypatch, is_copied
):
    forget_http_proxies(monkeypatch)
    db.connect().execute("""
        CREATE TABLE old_a AS SELECT generate_series(1, 1200) AS id;
        CREATE TABLE old_b AS SELECT generate_series(1, 34) AS id
    """)
    with receiving() as receiver:
        flags = ["--webhook", receiver.url]
        agent = guard(destructive="approve", journal=is_copied, flags=flags).connect()
        request = held(agent, "ALTER TABLE customers DROP notes", "DROP TABLE old_a, old_b")
        wait_until(lambda: receiver.received)
    stake = requests.find(db.connect(site.role), request).at_stake()
    assert stake == f"1,234 rows and 400 values {'can' if is_copied else 'cannot'} be brought back"
    assert stake in json.loads(receiver.received[0][1])["text"]
    assert stake in command(db, site, "approvals", "list")
    shown = command(db, site, "approvals", "show", request)
    fate = "pgguard restore can bring it back" if is_copied else "It cannot be brought back"
    assert f"drop table public.old_a: 1,200 rows. {fate}" in shown

    sign_in(page, site)
    press(page, stake, "link")
    expect(page.locator("#losses h2")).to_have_text(stake)
    assert sorted(page.locator("#losses b").all_inner_texts()) == [
        "1,200 rows",
        "34 rows",
        "400 values",
    ]


def test_a_request_says_how_it_differs_and_that_it_was_undone(db, page, site, agent):
    work = "UPDATE customers SET tier = 'gold' WHERE name LIKE 'Customer 39_'"
    approver = db.connect(site.role)
    requests.decide(approver, held(agent, work), True)
    db.execute("UPDATE customers SET name = 'Customer 39x' WHERE id = 1")
    request = held(agent, work)
    sign_in(page, site, f"/requests/{request}")
    expect(page.locator("#differences")).to_contain_text("did not show, such as id = 1")
    expect(page.locator("aside")).to_contain_text("until the agent sends this work again")
    page.get_by_text("What an approval covers").click()
    expect(page.get_by_text("bound to the trial's rows and values")).to_be_visible()
    press(page, "Approve")
    with agent.transaction():
        agent.execute(work)
    refresh(page)
    expect(page.locator("#state .pill")).to_have_text("Applied")

    receipt = requests.find(approver, request).receipt_id
    runner.apply(approver, [history.find(approver, receipt)])
    refresh(page)
    expect(page.get_by_role("status")).to_contain_text(f"{site.role} undid it")
    page.goto(site.url)
    expect(page.locator("#earlier .pill").first).to_have_text("Undone")
    assert f"{request}  undone" in command(db, site, "approvals", "list", "--status", "applied")
    assert f"Undone by {site.role}" in command(db, site, "approvals", "show", request)


def test_failed_work_shows_its_cause_and_is_tried_again_or_withdrawn(db, page, site):
    request = site.agent.request()
    db.execute("UPDATE pgguard.approval_requests SET applier = 'pgguard', reason = 'Ticket <7>'")
    sign_in(page, site, f"/requests/{request}")
    expect(page.locator(".said")).to_contain_text("Ticket <7>")
    expect(page.locator("aside")).to_contain_text("pgguard runs this work within seconds, as agent")
    expect(page.locator("aside")).to_contain_text("Only the number of rows is bound in public.t")
    press(page, "Approve")
    site.agent.execute("SELECT pgguard.finish_applying(%s, '', 'deadlock detected')", [request])
    refresh(page)
    expect(page.get_by_role("status")).to_contain_text("deadlock detected")
    assert "deadlock detected" in command(db, site, "approvals", "show", request)
    press(page, "Try again")
    assert site.agent.status(request)[0] == "approved"
    site.agent.execute("SELECT pgguard.withdraw(%s)", [request])
    refresh(page)
    expect(page.get_by_role("status")).to_contain_text("Withdrawn by the agent")
    assert "Withdrawn by the agent" in command(db, site, "approvals", "show", request)


def test_each_way_to_loosen_is_a_control_and_none_stands_in_the_way_of_deny(db, page, site, agent):
    sign_in(page, site)
    for most, (label, typed, button, expected) in enumerate(
        [
            ("Any rows,", "2,000", "Approve", (True, 2000, None, False)),
            ("in batches", "300 000", "Approve", (True, None, 300_000, False)),
            ("Any values", None, "Approve", (True, None, None, True)),
            ("Any rows,", "2,000 or so", "Deny", (False, None, None, False)),
        ]
    ):
        request = held(agent, f"UPDATE customers SET field_{most} = '' WHERE id < 9")
        page.goto(f"{site.url}/requests/{request}")
        page.get_by_text("Allow more rows").click()
        page.get_by_label(label).fill(typed) if typed else page.get_by_label(label).check()
        press(page, button)
        found = requests.find(db.connect(site.role), request)
        assert (found.approved, found.up_to, found.batches_up_to, found.any_values) == expected


def test_a_note_outlasts_the_end_of_a_sign_in(page, site):
    request = site.agent.request()
    sign_in(page, site, f"/requests/{request}")
    page.get_by_label("Note for the agent").fill("Only last year's")
    page.context.clear_cookies()
    press(page, "Deny")
    page.get_by_label("Role").fill(site.role)
    page.get_by_label("Password").fill(site.password)
    press(page, "Sign in")
    expect(page.get_by_label("Note for the agent")).to_have_value("Only last year's")
    press(page, "Deny")
    assert site.agent.status(request) == ("denied", "Only last year's")
    assert page.evaluate("sessionStorage.length") == 0
