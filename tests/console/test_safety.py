"""Signing in, and what the console refuses."""

import signal

import pytest

from pgguard.approvals import approvers
from pgguard.console import logins
from pgguard.demo.processes import Child
from pgguard.demo.proxy import json_lines
from support import PGGUARD, pgguard, wait_until
from support.console import Visitor
from support.postgres import Certificates


def test_a_form_from_another_site_or_without_its_token_does_nothing(db, site):
    request, visitor = site.agent.request(), site.visitor()
    path = f"/requests/{request}"
    for forged in [
        {"token": ""},
        {"token": site.visitor().token},
        {"headers": {"Origin": "http://localhost:1"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Sec-Fetch-Site": "same-site"}},
    ]:
        assert visitor.post(path, decision="approve", **forged).status == 403
    assert Visitor(site.url).post(path, decision="approve", token=visitor.token).status == 403
    visitor.get(f"{path}?decision=approve&token={visitor.token}")
    assert site.agent.status(request)[0] == "pending"
    elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert (
        Visitor(site.url).sign_in(site.role, site.password, db.name, headers=elsewhere).status
        == 403
    )

    reply = visitor.post(path, {"Origin": site.url}, decision="approve")
    assert site.agent.status(request)[0] == "approved"
    assert "frame-ancestors 'none'" in reply.headers["Content-Security-Policy"]
    (cookie,) = visitor.cookies
    assert cookie.has_nonstandard_attr("HttpOnly")
    assert cookie.get_nonstandard_attr("SameSite") == "Lax"


def test_signing_in_leads_only_to_the_console_and_to_the_database_that_a_link_names(db, site):
    visitor = Visitor(site.url)
    for then in ["//localhost:1/", "http://localhost:1/", "/\\localhost:1"]:
        assert visitor.sign_in(site.role, site.password, db.name, then=then).url == f"{site.url}/"
    assert "This link is for the database other" in visitor.get("/requests/x?database=other").text


def test_the_consoles_own_environment_signs_nobody_in(new_site, new_db, new_postgres, monkeypatch):
    db = new_db(new_postgres(hba=["host all postgres 127.0.0.1/32 trust"]))
    site = new_site(db)
    monkeypatch.setenv("PGPASSWORD", site.password)
    visitor = Visitor(site.url)
    assert visitor.sign_in(site.role, "", db.name).status == 400
    assert visitor.sign_in(site.role, "\0x", db.name).status == 400
    assert "did not check that password" in visitor.sign_in("postgres", "any", db.name).text
    assert not visitor.cookies


def test_guessing_a_password_is_slowed(db, site):
    visitor = Visitor(site.url)
    guesses = [visitor.sign_in("agent", "guess", db.name).status for _ in range(6)]
    assert guesses == [403] * 5 + [429]
    site.visitor()


def test_a_sign_in_ends_with_its_connection(db, site, monkeypatch):
    def ended(visitor, act):
        stolen = Visitor(site.url)
        stolen.cookies.set_cookie(*visitor.cookies)
        act()
        assert 'name="password"' in stolen.get("/").text
        wait_until(lambda: db.sessions(site.role) == [], "its connection to close")

    visitor = site.visitor()
    ended(visitor, lambda: visitor.post("/sign-out"))
    ended(site.visitor(), lambda: monkeypatch.setattr(logins, "LIFETIME", 0))
    monkeypatch.undo()
    ended(site.visitor(), lambda: db.execute(f"ALTER ROLE {site.role} NOLOGIN"))
    db.execute(f"ALTER ROLE {site.role} LOGIN")
    ended(site.visitor(), lambda: approvers.remove(db.connect("postgres"), site.role))


def test_a_page_that_refreshes_itself_does_not_keep_a_sign_in_alive(db, new_site):
    site = new_site(db, idle_timeout=2)
    visitor = site.visitor()
    wait_until(lambda: visitor.get("/", {"Pgguard-Live": "1"}).status == 403, "it to expire")


def test_one_role_holds_few_connections(db, site):
    visitors = [site.visitor() for _ in range(6)]
    assert [each.get("/").status for each in visitors] == [403] + [200] * 5
    wait_until(lambda: len(db.sessions(site.role)) == 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "0.0.0.0:0"], "--allow-plaintext-clients"),
        (["--tls-cert", "a.pem"], "go together"),
        (["--tls-cert", "a.pem", "--tls-key", "b.pem"], "cannot load the certificate a.pem"),
        (["--upstream", "postgresql://me:secret@127.0.0.1"], "leave the login out"),
        (["--url", "tools.test/{x}"], "write --url as"),
        (["--upstream", "secret"], "postgresql://HOST:PORT"),
    ],
)
def test_unsafe_or_wrong_flags_are_named(postgres, flags, message):
    result = pgguard("console", "--upstream", postgres.url, *flags)
    assert result.returncode == 2
    assert message in result.stderr
    assert "secret" not in result.stderr


def test_sighup_takes_a_new_certificate_and_survives_a_bad_one(postgres, tmp_path):
    files, log = Certificates.issue(tmp_path), tmp_path / "log"
    command = [*PGGUARD, "console", "--upstream", postgres.url, "--listen", "127.0.0.1:0"]
    child = Child([*command, *files.flags], log, signal.SIGKILL)

    def logged(name):
        return wait_until(lambda: [e for e in json_lines(log.read_text()) if e["event"] == name])

    try:
        url = logged("listening")[0]["url"]
        Certificates.issue(tmp_path)
        child.process.send_signal(signal.SIGHUP)
        logged("reloaded")
        files.key.write_text("")
        child.process.send_signal(signal.SIGHUP)
        logged("reload_failed")
        assert Visitor(url, files.ca).get("/healthz").status == 200
        assert child.stop(signal.SIGTERM) == 0
    finally:
        child.kill()
