"""The status page in Chromium, in front of a real proxy."""

import os
import signal

import psycopg
import pytest
from playwright.sync_api import expect

from support import wait_until, wire
from support.proxy import policy_toml
from support.wire import dial

HTML = "<img src=x onerror=alert(1)></td><script>alert(2)</script>&lt;"
DEBIT = "UPDATE accounts SET balance = balance - 8675309 WHERE id = 1"


def test_the_page_follows_the_proxy_and_shows_a_clients_html_as_text(guard, page):
    proxy = guard(private=True, require_where=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda complaint: complaints.append(complaint))

    reply = page.goto(proxy.metrics_url)
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    expect(page.locator("#readiness")).to_have_text("ready")
    expect(page.locator("#sessions")).to_contain_text("No sessions")
    expect(page.locator("#profiles")).to_contain_text("WHERE")

    proxy.connect(application_name="bystander")
    agent = proxy.connect(application_name=HTML)
    agent.execute("BEGIN")
    with pytest.raises(psycopg.Error, match="missing_where"):
        agent.execute("""UPDATE accounts AS "<b>bold</b>" SET balance = '8675309'""")

    sessions = page.locator("#sessions tr")
    expect(sessions.first.locator("td").nth(0)).to_have_text("fenced")
    expect(sessions.first.locator("td").nth(1).locator(".name")).to_have_text(HTML)
    refusal = page.locator("#events tr", has_text="missing_where")
    expect(refusal).to_contain_text(HTML)
    expect(refusal).to_contain_text("<b>bold</b>")
    assert page.locator("body img, body script, body b").count() == 0
    assert "8675309" not in page.content()

    expect(sessions).to_have_count(2)
    page.get_by_role("searchbox").fill("BYSTANDER")
    expect(sessions).to_have_count(1)
    expect(sessions).to_contain_text("idle")
    assert complaints == []
    assert all(url.startswith(f"{proxy.metrics_url}/") for url in requests)

    proxy.kill()
    expect(page.locator("#readiness")).to_have_text("no answer")
    expect(page.locator("#problems")).to_contain_text("as of")


def test_the_holder_of_a_lock_is_first_among_thirty_and_its_command_frees_the_rest(db, guard, page):
    probe = ["--probe-dsn", f"user=agent password={db.password}"]
    proxy = guard(flags=["--console-url", "https://console.test/", *probe])
    dial(proxy, application_name="report").each("BEGIN", "SELECT * FROM accounts")
    for number in range(26):
        dial(proxy, application_name=f"worker-{number}").sql("SELECT 1")
    holder = dial(proxy, application_name="pool")
    holder.each("SET application_name = 'refunds'", "BEGIN", DEBIT)
    holder.each(*3 * ["INSERT INTO t SELECT count(*) FROM t"], "SELECT 1")
    for name in "checkout", "invoices":
        dial(proxy, application_name=name).send(wire.Q(f"BEGIN; {DEBIT}; COMMIT"))
    wait_until(lambda: db.blocked() == 2, "two waits")

    page.goto(proxy.metrics_url)
    rows = page.locator("#sessions tr")
    names = rows.locator(".name")
    expect(rows).to_have_count(30)
    expect(rows.first).to_contain_text("Sits on uncommitted writes. Blocks 2 sessions.")
    expect(rows.first).to_contain_text("UPDATE accounts SET balance = balance - ? WHERE id = ?")
    expect(rows.first).to_contain_text("INSERT INTO t SELECT count(*) FROM t 3\xd7, 3 rows")
    assert names.all_inner_texts()[:4] == ["refunds", "checkout", "invoices", "report"]
    expect(rows.nth(1)).to_contain_text(f"Waits for refunds (pid {holder.pid})")
    expect(rows.first.get_by_role("link")).to_have_attribute(
        "href", "https://console.test/sessions"
    )
    assert "8675309" not in page.content()

    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to refusals")).to_be_in_viewport()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#events-sort-0")).to_be_focused()
    link = rows.first.get_by_role("link").element_handle()
    link.focus()
    wait_until(lambda: not link.evaluate("link => link.isConnected"), "the next refresh")
    expect(rows.first.get_by_role("link")).to_be_focused()

    for words, count in ("stuck", 3), ("STUCK running", 2), ("idle in_transaction", 2), ("", 30):
        page.get_by_role("searchbox").fill(words)
        expect(rows).to_have_count(count)
    for first in "checkout", "worker-9", "refunds":
        page.locator(".sessions").get_by_role("button", name="Agent").click()
        expect(names.first).to_have_text(first)

    page.set_viewport_size({"width": 390, "height": 700})
    page.evaluate("scrollTo(0, 0)")
    page.get_by_role("button", name="Pause").click()
    for part in ".state", ".agent", ".for", ".age", "code":
        expect(rows.first.locator(part)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("[title]").count() == 0

    page.context.grant_permissions(["clipboard-read"])
    rows.first.get_by_role("button", name="Copy").click()
    db.execute(page.evaluate("navigator.clipboard.readText()"))
    wait_until(lambda: db.balances()[0] == 500 - 2 * 8675309, "the two to commit")


def test_rejected_logins_repeated_refusals_and_a_failed_reload_are_explained(guard, page):
    proxy = guard(private=True)
    agent = proxy.connect(application_name="looper")
    for _ in range(150):
        with pytest.raises(psycopg.Error):
            agent.execute(DEBIT)
    varied = proxy.connect(application_name="varied")
    for number in range(60):
        with pytest.raises(psycopg.Error):
            varied.execute(f"DELETE FROM t AS t{number}")
    with pytest.raises(psycopg.OperationalError):
        proxy.connect(password="wrong")
    proxy.policy_file.write_text(policy_toml(require_were=True, statement_timeout="30 sec"))
    proxy.signal(signal.SIGHUP)

    page.goto(proxy.metrics_url)
    expect(page.locator("#problems")).to_contain_text("did you mean 'require_where'")
    events = page.locator("#events tr")
    expect(page.locator("#problems")).to_contain_text(
        """'30 sec' is not a duration; write a number and a unit in quotes, such as "30s" (the"""
    )
    refused = events.filter(has_text="write_outside_transaction")
    expect(refused).to_contain_text(["looper", "varied"])
    expect(refused.locator(".for")).to_contain_text(["150\xd7", "60\xd7"])
    expect(events.first).to_contain_text("looper")
    expect(events.filter(has_text="authentication_failed")).to_contain_text("agent@")
    page.get_by_role("searchbox").fill("looper write_outside")
    expect(events).to_have_count(1)
    expect(page.locator("#sessions tr")).to_contain_text("looper")


def test_connections_that_a_stop_of_postgres_ends_are_not_called_refused(
    new_postgres, new_db, guard, page
):
    db = new_db(new_postgres())
    proxy = guard(db=db)
    agents = [dial(proxy, application_name=f"idle-{number}") for number in range(30)]
    db.execute("SELECT pg_terminate_backend(%s)", [agents[0].pid])
    agents[0].read_to_end()
    db.server.crash()

    page.goto(proxy.metrics_url)
    expect(page.locator("#lost .for")).to_contain_text(["29\xd7", "1\xd7"])
    expect(page.locator("#lost .rule")).to_have_text(["upstream_lost", "ended_by_server"])
    expect(page.locator("#events")).to_contain_text("None since")
    for label, count in ("Refused", "0"), ("Lost connections", "30"):
        expect(page.locator("#totals div", has_text=label).locator("dd")).to_have_text(count)
    assert proxy.metric("pgguard_session_refusals_total") == 0
    assert (len(proxy.events("connection_lost")), proxy.events("refusal")) == (30, [])


def test_health_stays_live_while_the_tables_are_paused_or_selected(
    new_postgres, new_db, guard, page
):
    db = new_db(new_postgres())
    proxy = guard(db=db, upstream=f"{db.server.url}?connect_timeout=1")
    postmaster = int(db.value("SELECT pg_read_file('postmaster.pid')").split()[0])
    proxy.connect(application_name="early")
    paused, selected = pages = page, page.context.browser.new_page()
    for each in pages:
        each.goto(proxy.metrics_url)
        expect(each.locator("#sessions")).to_contain_text("early")
    paused.get_by_role("button", name="Pause").click()
    selected.evaluate("getSelection().selectAllChildren(document.querySelector('.agent .name'))")
    proxy.connect(application_name="late")

    def expect_warning(badge, words):
        for each, why in zip(pages, ["paused", "text selected"], strict=True):
            each.evaluate("scrollTo(0, 9999)")
            expect(each.locator("#problems")).to_contain_text(words)
            expect(each.locator("#problems")).to_be_in_viewport()
            expect(each.locator("#readiness")).to_have_text(badge)
            expect(each.locator("#age")).to_contain_text(f"{why}: tables")
            assert "late" not in each.locator("#sessions").inner_text()

    os.kill(postmaster, signal.SIGSTOP)
    try:
        expect_warning("not ready", "no answer in 1s")
    finally:
        os.kill(postmaster, signal.SIGCONT)
    os.kill(postmaster, signal.SIGTERM)  # a smart shutdown, which waits for the sessions
    expect_warning("not ready", "shutting down")
    db.server.stop()
    with pytest.raises(psycopg.OperationalError):
        proxy.connect()
    expect_warning("not ready", "Connection refused")
    proxy.kill()
    expect_warning("no answer", "not answering")
    assert selected.evaluate("getSelection().toString()").strip() == "early"
