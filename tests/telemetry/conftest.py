"""A browser, and telemetry by itself for states too costly to reach for real."""

import itertools

import aiohttp
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from pgguard.policy.file.loading import load
from pgguard.session.record.attempt import Attempt
from pgguard.session.record.events import ActivitySnapshot, Login, Vitals
from pgguard.telemetry.approvals import Approvals
from pgguard.telemetry.observer import Telemetry
from support import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser.new_page()
        browser.close()


class Rig:
    """Its clock moves only when the test moves it."""

    def __init__(self):
        self.now = 1_800_000_000.0
        self.approvals = Approvals()
        self.numbers = itertools.count()
        self.telemetry = Telemetry(None, lambda: self.now, approvals=self.approvals)
        self.telemetry.policy_loaded(load(None))
        self.client = None

    def open(self, user="agent", application_name="", mode="enforce"):
        """A new session's vitals, and the totals that it shares."""
        login = Login(f"s{next(self.numbers)}", user, "app", application_name, "127.0.0.1")
        vitals = Vitals(login, self.now)
        vitals.profile, vitals.mode = "agents", mode
        snapshot = ActivitySnapshot(Attempt(login.session_id, 1), None, [], False, self.now, 0, b"")
        totals = self.telemetry.totals_for(vitals)
        self.telemetry.session_opened(vitals, lambda: snapshot, ("db", 5432))
        return vitals, totals

    async def get(self, path):
        async with self.client.get(path) as reply:
            return reply.status, await reply.text()

    async def samples(self, name):
        _, text = await self.get("/metrics")
        wanted = "\n".join(line for line in text.split("\n") if line.startswith(name))
        families = text_string_to_metric_families(wanted)
        return [sample for family in families for sample in family.samples if sample.name == name]

    async def value(self, name):
        (sample,) = await self.samples(name)
        return sample.value

    async def exported(self):
        return [sample.labels["session"] for sample in await self.samples("pgguard_session_info")]


@pytest.fixture
async def rig():
    rig = Rig()
    port = await rig.telemetry.start("127.0.0.1", 0, False)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as rig.client:
        yield rig
    await rig.telemetry.close()
