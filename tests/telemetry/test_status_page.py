"""The status page in Chromium, in front of a real proxy."""

import os
import signal

import psycopg
import pytest
from playwright.sync_api import expect, sync_playwright

from support import program, wait_until, wire
from support.proxy import policy_toml
from support.wire import dial

HTML = "<img src=x onerror=alert(1)></td><script>alert(2)</script>&lt;"
DEBIT = "UPDATE accounts SET balance = balance - 8675309 WHERE id = 1"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser.new_page()
        browser.close()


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
    proxy = guard(flags=["--console-url", "https://console.test/"])
    dial(proxy, application_name="report").each("BEGIN", "SELECT * FROM accounts")
    for number in range(26):
        dial(proxy, application_name=f"worker-{number}").sql("SELECT 1")
    holder = dial(proxy, application_name="pool")
    holder.each("SET application_name = 'refunds'", "BEGIN", DEBIT)
    for name in "checkout", "invoices":
        dial(proxy, application_name=name).send(wire.Q(f"BEGIN; {DEBIT}; COMMIT"))
    wait_until(lambda: db.blocked() == 2, "two waits")

    page.goto(proxy.metrics_url)
    rows = page.locator("#sessions tr")
    names = rows.locator(".name")
    expect(rows).to_have_count(30)
    expect(rows.first).to_contain_text("Sits on uncommitted writes. Likely blocks 2 sessions.")
    expect(rows.first).to_contain_text("UPDATE accounts SET balance = balance - ? WHERE id = ?")
    assert names.all_inner_texts()[:4] == ["refunds", "checkout", "invoices", "report"]
    expect(rows.nth(1)).to_contain_text(f"likely behind refunds (pid {holder.pid})")
    expect(rows.first.get_by_role("link")).to_have_attribute(
        "href", "https://console.test/sessions"
    )
    assert "8675309" not in page.content()

    for words, count in ("stuck", 3), ("STUCK running", 2), ("idle in_transaction", 2), ("", 30):
        page.get_by_role("searchbox").fill(words)
        expect(rows).to_have_count(count)
    for first in "checkout", "worker-9", "refunds":
        page.locator(".sessions").get_by_role("button", name="Agent").click()
        expect(names.first).to_have_text(first)

    page.set_viewport_size({"width": 390, "height": 700})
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
    with pytest.raises(psycopg.OperationalError):
        proxy.connect(password="wrong")
    proxy.policy_file.write_text(policy_toml(require_were=True))
    proxy.signal(signal.SIGHUP)

    page.goto(proxy.metrics_url)
    expect(page.locator("#problems")).to_contain_text("did you mean 'require_where'")
    events = page.locator("#events tr")
    expect(events.filter(has_text="write_outside_transaction")).to_contain_text("150")
    expect(events.filter(has_text="authentication_failed")).to_contain_text("agent@")
    page.get_by_role("searchbox").fill("looper write_outside")
    expect(events).to_have_count(1)
    expect(page.locator("#sessions tr")).to_contain_text("looper")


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
