"""Signing in through a real OpenID provider, with no Postgres role."""

import html
import re
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from pgguard.cli import approvers, console, journal
from pgguard.console.server import in_background
from pgguard.console.settings import Settings
from support import program, wire
from support.console import Visitor
from support.journal import watch
from support.tenants import PINNED
from support.tokens import passfile

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
EMPTY = "BEGIN; UPDATE accounts SET balance = 0 WHERE id = 1; COMMIT"


@pytest.fixture
def site(db, provider, tmp_path):
    watch(db, "accounts")
    role, secret = db.create_role("IN ROLE agent"), tmp_path / "secret"
    secret.write_text(f"{provider.client_secret}\r\n", encoding="utf-8-sig")

    def change(*arguments):
        result = CliRunner().invoke(approvers.command, [*arguments, "--dsn", db.admin_dsn])
        assert result.exit_code == 0, result.output
        return result.output

    change("add", role)
    change("add", "--email", "Ann@Example.com")
    settings = Settings(
        None,
        port=provider.console_port,
        oidc_issuer=provider.url,
        oidc_client_id="console",
        oidc_client_secret=secret,
        dsn=db.dsn_for(role),
    )
    with ExitStack() as stack:
        url = stack.enter_context(in_background(settings))
        yield SimpleNamespace(url=url, role=role, approvers=change)


def sign_in(site, name, then="/"):
    visitor = Visitor("")
    form = visitor.get(f"{site.url}/oidc-sign-in?then={then}").url
    reply = visitor.post(form, name=name)
    visitor.url = site.url
    return visitor, reply


def test_in_a_browser_a_person_signs_in_approves_and_undoes(db, guard, site, provider, tmp_path):
    policy = provider.policy(**PINNED, journal=True, approve_tables=["public.accounts"])
    agent = wire.dial(guard(policy, flags=passfile(tmp_path, db.server)), password=provider.token())
    assert agent.sql(EMPTY).rule == "approval_required"
    request = db.value("SELECT id FROM pgguard.approval_requests")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = browser.new_page()

        def press(name, role="button"):
            with page.expect_navigation():
                page.get_by_role(role, name=name).first.click()

        page.goto(f"{site.url}/requests/{request}")
        assert page.get_by_label("Password").count() == 0
        press("single sign-on", "link")
        page.get_by_label("Name").fill("ann")
        press("Go on")
        expect(page.locator(".who")).to_contain_text("ann@example.com")
        press("Approve")
        agent.each("ROLLBACK", EMPTY)
        assert db.balances() == [0, 0]
        page.goto(f"{site.url}/changes/{agent.show('receipt')['id']}")
        press(re.compile("undo", re.IGNORECASE))
        press(re.compile("^Undo"))
        assert db.balances() == [500, 0]
    person = f"ann@example.com (as {site.role})"
    arguments = ["log", "--dsn", db.admin_dsn, "--table", "accounts", "--key", "id=1"]
    history = CliRunner().invoke(journal.command, arguments).output
    for words in ("for acme, app.tenant = acme", f"Approved by {person}", f"Undone by {person}"):
        assert words in history


def test_nobody_decides_a_request_of_their_own_subject(db, guard, site, issuer, tmp_path):
    policy = issuer.policy(approve_tables=["public.accounts"])
    proxy = guard(policy, flags=passfile(tmp_path, db.server))
    ann = sign_in(site, "ann")[0]
    for subject, is_own in [("ann", True), ("ANN@example.com", True), ("<b>bob", False)]:
        assert wire.dial(proxy, password=issuer.token(sub=subject)).sql(EMPTY).errors
        newest = "FROM pgguard.approval_requests ORDER BY created_at DESC LIMIT 1"
        page = f"/requests/{db.value(f'SELECT id {newest}')}"
        assert f"for subject {html.escape(subject)}" in ann.get(page).text
        assert ("nobody decides their own" in ann.post(page, decision="approve").text) == is_own
        assert db.value(f"SELECT approved {newest}") == (None if is_own else True)


def test_only_those_on_the_list_get_in_and_only_while_they_are_on_it(site):
    for name in ("bob", "dana", "fake-ann"):
        reply = sign_in(site, name)[1]
        assert (reply.status, "is not an approver" in reply.text) == (403, True)
    assert "access_denied" in sign_in(site, "")[1].text
    site.approvers("add", "--group", "oncall")
    assert "oncall" in site.approvers("list")
    dana, reply = sign_in(site, "dana", "/changes")
    assert (reply.status, reply.url) == (200, f"{site.url}/changes")
    assert sign_in(site, "ann", "//127.0.0.1:1/")[1].url == f"{site.url}/"
    site.approvers("remove", "--group", "oncall")
    assert dana.get("/changes").status == 403


def test_an_answer_counts_once_and_only_in_the_browser_that_asked(site, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "urllib.request.HTTPRedirectHandler.redirect_request", lambda *all: seen.append(all[-1])
    )
    ann = Visitor("")
    ann.get(f"{site.url}/oidc-sign-in")
    assert parse_qs(urlsplit(seen[0]).query)["code_challenge_method"] == ["S256"]
    ann.get(seen[-1])
    ann.post(seen[-1], name="ann")
    ann.get(seen[-1])
    callback, stranger = seen[-1], Visitor("")
    stranger.get(f"{site.url}/oidc-sign-in")
    assert stranger.get(callback).status == 403
    assert ann.get(callback.replace("state=", "state=x")).status == 403
    assert [ann.get(callback).status for _ in range(2)] == [303, 502]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --upstream, or --oidc-issuer"),
        ("--oidc-issuer https://a.test --dsn x", "needs --oidc-client-id, --oidc-client-secret"),
        ("--oidc-issuer http://a.test {rest}", "must begin with https://"),
        ("--oidc-issuer https://a.test {rest}", "cannot read the client secret"),
    ],
)
def test_a_bad_set_up_names_its_cause(flags, message, tmp_path, monkeypatch):
    monkeypatch.setattr(console.logs, "configure", lambda *_: None)
    rest = f"--oidc-client-id c --oidc-client-secret {tmp_path}/none --dsn user=c"
    assert message in CliRunner().invoke(console.command, flags.format(rest=rest)).output
