from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from console.browsing import PHONE
from playwright.sync_api import sync_playwright

from pgguard.approvals import approvers
from pgguard.cli import journal
from pgguard.console.server import in_background
from pgguard.console.settings import Settings
from support import program
from support.approvals import Asker
from support.console import Visitor

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def new_site():
    """A console in front of a database with a ledger, an approver and a watched `accounts`."""
    with ExitStack() as consoles:

        def create(db, **settings):
            db.install_ledger()
            watch = ["watch", "--dsn", db.admin_dsn, "public.accounts"]
            assert CliRunner().invoke(journal.command, watch).exit_code == 0
            role = db.create_role("CREATEROLE")
            db.execute(f"GRANT agent TO {role} WITH ADMIN OPTION")
            with db.server.connect(db.name) as owner:
                approvers.add(owner, role)
            console = in_background(Settings(f"{db.server.url}/{db.name}", port=0, **settings))
            url, password = consoles.enter_context(console), db.server.password(role)

            def visitor():
                visitor = Visitor(url)
                assert visitor.sign_in(role, password, db.name).status == 200
                return visitor

            agent = Asker(db.connect())
            return SimpleNamespace(
                url=url, role=role, password=password, agent=agent, visitor=visitor
            )

        yield create


@pytest.fixture
def site(db, new_site):
    return new_site(db)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A script's error, a dialog or a request to another address fails the test."""
    page = browser.new_page(viewport={"width": PHONE, "height": 844}, color_scheme="light")
    complaints, origins = [], set()
    for event in ("dialog", "pageerror"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.on(
        "console", lambda line: "Content Security" in line.text and complaints.append(line.text)
    )
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert (complaints, len(origins)) == ([], 1)
