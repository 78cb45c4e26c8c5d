"""Steps that the tests in Chromium share."""

from playwright.sync_api import expect

LAPTOP, PHONE = 1280, 390

expect.set_options(timeout=30_000)


def sign_in(page, site, path="/", role=None, password=None):
    page.goto(site.url + path)
    page.get_by_label("Role").fill(role or site.role)
    page.get_by_label("Password").fill(password or site.password)
    press(page, "Sign in")


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).click()
    assert fits(page)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def refresh(page):
    """As coming back to the tab does, which spares the wait for the timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
