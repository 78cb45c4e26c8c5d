"""The status page in Chromium, in front of a real proxy."""

import psycopg
import pytest
from playwright.sync_api import expect, sync_playwright

from support import program

HTML = "<img src=x onerror=alert(1)></td><script>alert(2)</script>&lt;"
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
    expect(sessions.first.locator("td").nth(1)).to_have_text(HTML)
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
