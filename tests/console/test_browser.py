"""The console in Chromium, in front of a real Postgres."""

import re

import psycopg
import pytest
from console.browsing import LAPTOP, PHONE, fits, press, refresh, sign_in
from playwright.sync_api import expect

from pgguard.approvals import requests
from pgguard.schema.stored_work import Ignored
from support import wait_until
from support.approvals import Asker, request_in, work_of
from support.ingress import ingress
from support.journal import Proxied, watch

HTML = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>&lt;"
DEBIT = "UPDATE accounts SET balance = balance - 100 WHERE id = 1"
ONE_ROW = {"public.accounts": {"update": 1}}


def tab_to(page, text):
    for _ in range(30):
        page.keyboard.press("Tab")
        if text in page.evaluate(
            "document.activeElement.closest('label, a, button')?.innerText ?? ''"
        ):
            return
    pytest.fail(f"the keyboard cannot reach {text}")


def enter(page):
    with page.expect_navigation():
        page.keyboard.press("Enter")


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_requests_are_read_approved_and_denied_by_keyboard_alone(page, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(site.url)
    expect(page.get_by_label("Role")).to_be_focused()
    page.keyboard.type(site.role)
    tab_to(page, "Password")
    page.keyboard.type(site.password)
    enter(page)
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    agent, work = site.agent, work_of(DEBIT)
    first = agent.request(work, ONE_ROW, sample=agent.rehearse(DEBIT))
    second = agent.request()
    refresh(page)
    expect(page).to_have_title(re.compile(r"^\(2\)"))
    tab_to(page, "Update 1 row in public.accounts")
    enter(page)
    assert page.locator("pre").inner_text().split() == DEBIT.split()
    expect(page.locator("#samples :is(del, ins)")).to_have_text(["500", "400"])
    assert fits(page)
    tab_to(page, "Approve")
    enter(page)
    expect(page.get_by_role("status")).to_contain_text(f"Approved by {site.role}")
    assert agent.ask(work, ONE_ROW)[:2] == ("approved", first)

    tab_to(page, "1 other request waiting")
    enter(page)
    tab_to(page, "Update 2,500 rows")
    enter(page)
    tab_to(page, "Note for the agent")
    page.keyboard.type("Only the first hundred")
    tab_to(page, "Deny")
    enter(page)
    assert agent.ask() == ("denied", second, "Only the first hundred")


def test_a_link_leads_through_sign_in_and_the_page_follows_another_approver(db, page, site):
    request, other = site.agent.request(), site.agent.request(work_of("DELETE FROM t"))
    path = f"/requests/{request}?database={db.name}"
    sign_in(page, site, path, "agent", db.password)
    expect(page.get_by_role("alert").last).to_contain_text("pgguard approvers add agent")
    sign_in(page, site, path, password="wrong")
    expect(page.get_by_role("alert").last).to_contain_text("password authentication failed")
    page.get_by_label("Password").fill(site.password)
    press(page, "Sign in")

    page.get_by_label("Note for the agent").fill("half typed")
    page.get_by_text("Allow more rows").click()
    page.get_by_label("Any rows,").fill("3000")
    page.keyboard.press("Enter")  # which must decide nothing
    site.agent.request(work_of("TRUNCATE t"))
    refresh(page)
    expect(page.locator("#waiting")).to_have_text("3")
    expect(page.get_by_label("Note for the agent")).to_have_value("half typed")
    press(page, "Approve")
    assert site.agent.ask(changes={"public.t": {"update": 3000}})[0] == "approved"

    page.goto(f"{site.url}/requests/{other}")
    requests.decide(db.connect("postgres"), other, False)
    refresh(page)
    expect(page.get_by_role("status")).to_contain_text("Denied by postgres")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_an_undo_shows_its_plan_first_and_stops_at_a_conflict(db, page, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    site.agent.commit("r-1", DEBIT)
    Asker(db.connect(db.create_role("IN ROLE agent"))).commit(
        "r-2", "DELETE FROM accounts WHERE id = 2"
    )
    sign_in(page, site, "/changes")
    expect(page.locator("#changes a")).to_have_count(2)
    page.get_by_label("Agent").fill("agent")
    page.get_by_label("Table").fill("accounts")
    press(page, "Filter")
    expect(page.locator("#changes a")).to_have_count(1)
    press(page, "Update 1 row in public.accounts", "link")
    expect(page.locator("del, ins")).to_have_text(["500", "400"])
    tab_to(page, "Plan the undo")
    enter(page)
    expect(page.locator("aside")).to_contain_text("revert balance in 1 row of public.accounts")
    assert db.balances() == [400]

    db.execute("UPDATE accounts SET balance = 7")
    press(page, "Undo now")
    expect(page.locator("aside")).to_contain_text("(id = 1): balance changed again")
    assert db.balances() == [7]
    db.execute("UPDATE accounts SET balance = 400")
    press(page, "Plan again")
    press(page, "Undo now")
    expect(page.locator("aside")).to_contain_text("This was undone")
    assert db.balances() == [500]


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_a_row_is_traced_to_its_change_which_is_undone_in_parts(db, guard, page, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    site.agent.execute("""
        CREATE TABLE customers (id int PRIMARY KEY, plan text, note text);
        INSERT INTO customers SELECT generate_series(1, 60), 'basic'
    """)
    watch(db, "customers")
    agent = Proxied(guard(journal=True, approve_above_rows=50).connect())
    upgrade = "UPDATE customers SET plan = 'gold' WHERE id > 0"
    with pytest.raises(psycopg.Error) as held:
        agent.commit(upgrade)
    requests.decide(db.connect(site.role), request_in(str(held.value)), True)
    agent.commit(upgrade)
    agent.commit(f"UPDATE customers SET plan = '{HTML}' WHERE id = 57")
    agent.commit("DELETE FROM customers WHERE id = 3")
    sign_in(page, site, "/changes")
    expect(page.locator(".touched")).to_have_text(
        [
            re.compile(r"id\s+3\s+plan gold"),
            re.compile(r"57\s+plan gold.*<img", re.S),
            re.compile(r"1, 2, 3, …\s+changed plan"),
        ]
    )
    expect(page.locator("#changes time").first).to_have_text(re.compile(r"\d\d:\d\d:\d\d UTC"))
    page.get_by_label("Table").fill("customers")
    page.get_by_label("Row").fill("id=57")
    press(page, "Filter")
    expect(page.locator("#changes a")).to_have_count(2)
    press(page, f"approved by {site.role}", "link")
    expect(page.locator(".statements")).to_contain_text("UPDATE customers SET plan =")
    press(page, "Last", "link")
    expect(page.locator("#rows h3")).to_contain_text("Rows 51 to 60 of 60")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 61

    press(page, "Plan the undo")
    expect(page.locator("aside")).to_contain_text("2 conflicts")
    with page.expect_navigation():
        page.locator("aside li", has_text="id = 57").get_by_role("link").click()
    expect(page.locator("ins")).to_have_text(HTML)
    page.go_back()
    press(page, "Plan to skip those rows")
    expect(page.locator("aside")).to_contain_text("revert plan in 58 rows")
    press(page, "Undo now")
    expect(page.locator(".facts")).to_contain_text(f"Partly undoneby {site.role}")
    assert db.value("SELECT count(*) FROM customers WHERE plan = 'basic'") == 58
    page.go_back()
    expect(page.get_by_role("heading", name="Undo the rest")).to_be_visible()


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_a_dropped_table_is_restored_once_its_name_is_free(db, guard, page, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    Proxied(guard(journal=True).connect()).commit("DROP TABLE accounts CASCADE")
    site.agent.execute("CREATE TABLE accounts ()")
    sign_in(page, site, "/changes")
    press(page, "Drop table public.accounts", "link")
    press(page, "Plan the restore")
    expect(page.get_by_role("alert").last).to_contain_text("Nothing was restored")
    site.agent.execute("DROP TABLE accounts")
    press(page, "Plan the restore")
    expect(page.locator("aside")).to_contain_text("public.accounts, with 2 rows")
    press(page, "Restore now")
    assert db.balances() == [500, 0]
    page.go_back()
    expect(page.locator("aside")).to_contain_text(f"This was restored By {site.role}")


def test_a_blocker_is_killed_and_its_role_paused_and_resumed(db, page, site):
    role = db.create_role("IN ROLE agent")
    db.execute(f"GRANT {role} TO {site.role} WITH ADMIN OPTION")
    holder, _ = db.connect(role), db.connect(role)
    holder.execute("BEGIN; INSERT INTO t VALUES (1)")
    site.agent.connection.pgconn.send_query(b"INSERT INTO t VALUES (1), (2)")
    wait_until(db.blocked)
    pid = holder.info.backend_pid
    sign_in(page, site, "/sessions")
    expect(page.locator(".session").first).to_contain_text("Blocks agent")
    expect(page.get_by_text(f"Waits for {role} ({pid})")).to_be_visible()
    press(page, f"Kill session {pid}", "link")
    page.get_by_label("Why").fill("It holds a lock")
    press(page, "Kill session")
    wait_until(lambda: db.ids() == [1, 2])

    press(page, f"Pause {role}", "link")
    page.get_by_label("Why").fill("It loops")
    press(page, "Pause role")
    expect(page.locator(".paused")).to_contain_text("It loops")
    assert db.sessions(role) == []
    with pytest.raises(psycopg.OperationalError, match="not permitted to log in"):
        db.connect(role)
    press(page, f"Resume {role}")
    db.connect(role)
    expect(page.locator("#history li")).to_contain_text(["resumed", "paused", "killed"])
    expect(page.locator("#history blockquote")).to_have_text(["It loops", "It holds a lock"])


def test_an_agents_html_stays_text(db, page, site):
    agent = Asker(db.connect(application_name=HTML))
    agent.execute(f'ALTER TABLE accounts ADD "{HTML}" text')
    change = f"""UPDATE accounts SET "{HTML}" = '{HTML}{"W" * 99}' WHERE id = 1"""
    sql = [change + " -- \u202e", Ignored(HTML, HTML)]
    work = work_of((sql, [{"type": 25, "text": HTML}]), scope={HTML: HTML})
    request = agent.request(
        work, {HTML: {HTML: 1}}, reasons=[HTML], destroyed=[HTML], sample=agent.rehearse(change)
    )
    agent.commit(HTML, change)
    agent.execute(f"BEGIN; SELECT '{HTML}'")
    change_id = db.value("SELECT holder FROM pgguard.journal_transactions")

    sign_in(page, site)
    for path in ["/", "/sessions", f"/changes/{change_id}", f"/requests/{request}"]:
        page.goto(site.url + path)
        expect(page.locator("main")).to_contain_text(HTML)
        assert page.locator("main img, main script").count() == 0
        assert fits(page), path
    expect(page.locator("pre")).to_contain_text(change + " -- \\u202e")


def test_a_page_says_when_postgres_goes_away_and_works_once_it_is_back(
    page, new_site, new_db, new_postgres
):
    db = new_db(new_postgres())
    site = new_site(db)
    request = site.agent.request()
    sign_in(page, site, f"/requests/{request}")
    page.context.set_offline(True)
    refresh(page)
    expect(page.locator("#stale")).to_contain_text("The console does not answer")
    page.context.set_offline(False)
    refresh(page)
    expect(page.locator("#stale")).to_be_empty()

    db.server.stop()
    refresh(page)
    expect(page.locator("#stale")).to_contain_text("The connection to Postgres was lost")
    press(page, "Approve")
    expect(page.get_by_role("alert").last).to_contain_text("nothing was done")
    sign_in(page, site, f"/requests/{request}")
    expect(page.get_by_role("alert").last).to_contain_text("Postgres does not answer")

    db.server.start()
    page.get_by_label("Password").fill(site.password)
    press(page, "Sign in")
    press(page, "Approve")
    assert Asker(db.connect()).status(request)[0] == "approved"


def test_it_works_under_a_path_that_an_ingress_strips(page, site):
    request, failures = site.agent.request(), []
    page.on("response", lambda reply: reply.status >= 400 and failures.append(reply.url))
    with ingress(site.url, "/tools/pgguard") as site.url:
        sign_in(page, site)
        page.context.add_cookies(
            [{"name": f"sso{n}", "value": "x" * 4000, "url": site.url} for n in range(3)]
        )
        press(page, "Update 2,500 rows", "link")
        press(page, "Approve")
        assert page.url == f"{site.url}/requests/{request}"
        expect(page.get_by_role("status")).to_contain_text(f"Approved by {site.role}")
        press(page, "Sign out")
    assert failures == []
