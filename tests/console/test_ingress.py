"""The console behind what a cluster puts in front of it."""

import html
import re
from urllib.parse import urljoin

import pytest

from pgguard.console.server import in_background
from pgguard.console.settings import Settings
from support.console import Visitor
from support.ingress import ingress

PREFIX = "/tools/pgguard"
NAMED = {"url": f"https://tools.test{PREFIX}/"}


@pytest.mark.parametrize(
    ("settings", "front", "start"),
    [
        ({}, {}, "/"),
        ({}, {"adds": {"X-Forwarded-Prefix": PREFIX}}, ""),
        (NAMED, {}, ""),
        (NAMED, {"strips": False}, ""),
    ],
    ids=["stripped", "forwarded", "named and stripped", "named and kept"],
)
def test_every_link_and_the_cookie_stay_under_a_path(db, new_site, settings, front, start):
    site = new_site(db, **settings)
    request = site.agent.request()
    with ingress(site.url, PREFIX, **front) as url:
        visitor = Visitor(url)
        then = re.search(r'name="then" value="(.*?)"', visitor.get(f"/requests/{request}").text)[1]
        landing = visitor.sign_in(site.role, site.password, db.name, then=then)
        assert (landing.status, landing.url) == (200, f"{url}/requests/{request}")
        assert [cookie.path for cookie in visitor.cookies] == [PREFIX]

        paths = [start]
        for path in paths:
            page = visitor.get(path)
            assert page.status == 200, path
            for kind, target in re.findall(r'(href|src|action)="(.*?)"', page.text):
                found = urljoin(page.url, html.unescape(target)).partition("#")[0]
                assert found.startswith(url), (path, target)
                if kind != "action" and found.removeprefix(url) not in paths:
                    paths.append(found.removeprefix(url))
        assert {"/static/console.css", "/changes", f"/requests/{request}"} < set(paths)
        assert [path for path in paths if "/kill" in path]

        assert visitor.post(f"/requests/{request}", decision="approve").url == landing.url
        assert db.column("SELECT decided_by::text FROM pgguard.approval_requests") == [site.role]
        assert visitor.post("/sign-out").url == f"{url}/sign-in"
        assert list(visitor.cookies) == []


def test_a_load_balancers_check_passes_and_shows_nothing(site):
    front = Visitor(site.url).get("/")
    assert (front.status, "Sign out" in front.text) == (200, False)
    assert Visitor(site.url).get("/changes").status == 403


def test_a_forwarded_prefix_cannot_lead_to_another_host(site):
    for prefix in "//other.test", "https://other.test", "/\\other.test", "/..":
        page = Visitor(site.url).get("/", {"X-Forwarded-Prefix": prefix})
        assert 'action="./sign-in"' in page.text


def test_the_cookies_of_other_sites_are_no_bar(site):
    (ours,) = site.visitor().cookies
    others = f'sso={"x" * 40_000}; prefs={{"a": "b c; pgguard_console=stale'
    header = f"{others}; {ours.name}={ours.value}; {others}"
    assert "Sign out" in Visitor(site.url).get("/", {"Cookie": header[:60_000]}).text


def test_a_certificate_that_is_not_trusted_is_not_called_an_outage(tls_postgres):
    with in_background(Settings(f"{tls_postgres.url}?sslrootcert=system", port=0)) as url:
        page = Visitor(url).sign_in("agent", tls_postgres.password("agent"), "postgres")
    assert "cannot set up TLS" in page.text
