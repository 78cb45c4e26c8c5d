"""Looks for approved work in each database for which the proxy has an agent's login.

A look is one short connection for all of a database's roles. An idle one that stayed open would
take a slot, and stand in the way of DROP DATABASE, a copy from a template and a smart shutdown.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Final

import psycopg
import structlog

from pgguard.policy.file.model import Policy
from pgguard.proxy import clock
from pgguard.proxy.agent_logins import AgentLogin, AgentLogins, is_wrong_password
from pgguard.proxy.applying import Claim
from pgguard.proxy.clients import Clients
from pgguard.proxy.passfile import Passfile
from pgguard.proxy.threads import in_thread
from pgguard.proxy.upstream import Upstream
from pgguard.proxy.upstreams import Upstreams
from pgguard.session.state.approval_setup import ApprovalSetup
from pgguard.telemetry.approvals import Approvals

LOOK_SECONDS: Final = 2.0
SLOW_SECONDS: Final = 30.0  # for what is rarely news: databases, new ledgers and mended passwords
START_SECONDS: Final = 5.0
MAX_LOGINS: Final = 1000
MAX_LOOKING: Final = 8
MAX_APPLYING: Final = 4
_HAS_LEDGER: Final = "SELECT pg_catalog.to_regproc('pgguard.roles_with_due_requests')"
_DUE: Final = "SELECT * FROM pgguard.roles_with_due_requests($1)"

log = structlog.get_logger()


@dataclass
class Standing:
    """What the last connection under a login showed."""

    works: bool = False
    fault: str = ""
    has_ledger: bool = False
    tried: float = -SLOW_SECONDS
    pause: float = 0.0  # until it is tried again, whether or not its database needs a look


class Applier:
    def __init__(
        self,
        passfile: Passfile,
        policy: Policy,
        upstreams: Upstreams,
        clients: Clients,
        setup: ApprovalSetup,
        approvals: Approvals,
    ) -> None:
        self._passfile = passfile
        self._upstreams = upstreams
        self._clients = clients
        self._setup = setup
        self._approvals = approvals
        self._logins = AgentLogins(passfile, policy, upstreams)
        self._standings: dict[AgentLogin, Standing] = {}
        self._listed: dict[AgentLogin, list[str]] = {}  # the databases that each lister found
        self._list_faults: dict[AgentLogin, str] = {}
        self._list_at = 0.0
        self._looking: set[tuple[Upstream, str]] = set()
        self._room_to_look = asyncio.Semaphore(MAX_LOOKING)
        self._watching: set[asyncio.Task[None]] = set()
        self._applying: set[asyncio.Task[None]] = set()
        self._is_stopping = False

    async def start(self) -> None:
        """Ahead of the first client, so that a wrong password is known, and a right one too."""
        self._report()
        if self._passfile.path is not None:
            first = _spawn(self._look_once(), self._watching)
            await asyncio.wait([first], timeout=START_SECONDS)

    def begin_applying(self) -> None:
        if self._passfile.path is not None:
            _spawn(self._keep_looking(), self._watching)

    def reloaded(self, policy: Policy) -> None:
        self._logins = AgentLogins(self._passfile, policy, self._upstreams)
        for standing in self._standings.values():
            standing.pause = 0.0
        self._list_at = 0.0
        self._choose_logins()

    def stop(self) -> None:
        """Work that is being applied goes on, like any open transaction."""
        self._is_stopping = True
        for task in self._watching:
            task.cancel()

    def is_idle(self) -> bool:
        return not self._applying

    async def _look_once(self) -> None:
        await self._list_databases()
        await asyncio.gather(*self._start_looks(may_apply=False))

    async def _keep_looking(self) -> None:
        while True:
            if clock.now() >= self._list_at:
                _spawn(self._list_databases(), self._watching)
            self._start_looks(may_apply=True)
            await asyncio.sleep(LOOK_SECONDS)

    async def _list_databases(self) -> None:
        self._list_at = clock.now() + SLOW_SECONDS
        logins, faults = self._logins, {}
        listers = logins.listers()
        for lister in listers:
            try:
                self._listed[lister] = await in_thread(lambda: logins.list_databases(lister))  # noqa: B023
            except psycopg.Error as error:
                faults[lister] = self._tell_fault(lister, error, self._list_faults.get(lister, ""))
                if not is_wrong_password(error) and _is_down(lister.upstream):
                    self._list_at = 0.0
        self._listed = {each: found for each, found in self._listed.items() if each in listers}
        self._list_faults = faults
        self._choose_logins()

    def _choose_logins(self) -> None:
        named = self._logins.named({name for each in self._listed.values() for name in each})
        kept = sorted(named, key=lambda each: each[:2])[:MAX_LOGINS]
        self._standings = {each: self._standings.get(each) or Standing() for each in kept}
        self._report()

    def _start_looks(self, may_apply: bool) -> list[asyncio.Task[None]]:
        by_database = defaultdict(list)
        for login in self._standings:
            by_database[login.upstream, login.database].append(login)
        places = [place for place in by_database if place not in self._looking]
        self._looking.update(places)
        return [
            _spawn(self._look(place, by_database[place], may_apply), self._watching)
            for place in places
        ]

    async def _look(
        self, place: tuple[Upstream, str], logins: list[AgentLogin], may_apply: bool
    ) -> None:
        try:
            due: set[str] = set()
            for login in self._whose_turn(logins):
                async with self._room_to_look:
                    due |= await self._ask(login, [each.user for each in logins])
        finally:
            self._looking.discard(place)
        for login in logins:
            standing = self._standings.get(login)
            if may_apply and login.user in due and standing is not None and standing.works:
                if len(self._applying) < MAX_APPLYING:
                    _spawn(self._apply_all(login), self._applying)

    def _whose_turn(self, logins: list[AgentLogin]) -> list[AgentLogin]:
        """Each whose password is to be checked, and one at least if a ledger is known of."""
        now = clock.now()
        standings = {each: self._standings[each] for each in logins if each in self._standings}
        turns = [login for login, each in standings.items() if now >= each.tried + each.pause]
        able = [login for login, each in standings.items() if each.works and each.has_ledger]
        if able and not set(able) & set(turns):
            turns.append(min(able, key=lambda login: standings[login].tried))
        return turns

    async def _ask(self, login: AgentLogin, users: list[str]) -> set[str]:
        """Which of the users have approved work in the login's database."""
        logins = self._logins

        def ask() -> set[str] | None:
            with logins.connect(login) as ledger, ledger.reading():
                if ledger.fetch(_HAS_LEDGER) == [(None,)]:
                    return None
                return {name or "" for (name,) in ledger.fetch(_DUE, json.dumps(users))}

        standing, due = self._standings.get(login) or Standing(), None
        try:
            due = await in_thread(ask)
        except psycopg.Error as error:
            backoff = 2 * standing.pause if standing.fault else LOOK_SECONDS
            standing.pause = 0.0 if _is_down(login.upstream) else min(backoff or 2, SLOW_SECONDS)
            standing.works, standing.fault = False, self._tell_fault(login, error, standing.fault)
        else:
            if not standing.works:
                log.info("apply_login_works", user=login.user, database=login.database)
            standing.works, standing.fault, standing.pause = True, "", SLOW_SECONDS
            standing.has_ledger = due is not None
        standing.tried = clock.now()
        self._report()
        return due or set()

    def _tell_fault(self, login: AgentLogin, error: psycopg.Error, known: str) -> str:
        cause = str(error).strip().partition("\n")[0] or "no answer"
        if cause != known:
            who = {"user": login.user, "database": login.database}
            log.error("apply_login_failed", file=str(self._passfile.path), **who, cause=cause)
        return cause

    def _report(self) -> None:
        tried = {login[:2]: each.works for login, each in self._standings.items()}
        tried |= {(lister.user, "*"): False for lister in self._list_faults}
        path, is_usable = self._passfile.path, not self._passfile.fault
        self._approvals.note_logins(None if path is None else (str(path), is_usable), tried)
        # After a restart, a file with a fault would give no login.
        self._setup.apply_for(frozenset([who for who in tried if tried[who] and is_usable]))

    async def _apply_all(self, login: AgentLogin) -> None:
        """In the order of approval. One that is slow leaves the rest to the next look."""
        while not self._is_stopping and login in self._standings:
            claim = Claim(self._logins, login)
            try:
                if not await claim.take():
                    return
                ending = await claim.apply(self._clients.on_own_client)
            except psycopg.Error as error:
                cause = str(error).strip().partition("\n")[0]
                log.warning("apply_interrupted", request=claim.request or None, cause=cause)
                return
            if ending is not None:
                self._approvals.note_ending(ending)


def _is_down(upstream: Upstream) -> bool:
    return all(host.fault or host.standby for host in upstream.hosts)


def _spawn(work: Coroutine[None, None, None], tasks: set[asyncio.Task[None]]) -> asyncio.Task[None]:
    def on_done(task: asyncio.Task[None]) -> None:
        tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            log.error("applier_crashed", exc_info=task.exception())

    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(on_done)
    return task
