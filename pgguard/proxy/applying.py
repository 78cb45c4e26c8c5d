"""Claims one approved request, runs it as an ordinary session, and records how that ended.

A claim only spares work, and lapses if its replica dies. It is the approval's own row in the
ledger that lets the work commit once, whoever sends it.
"""

import asyncio
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, TypeVar

import psycopg
import structlog

from pgguard.client import replay
from pgguard.client.client import Client
from pgguard.client.connection import Connection, UnguardedError
from pgguard.client.replay import Asker, StoredRequest, UnreplayableError
from pgguard.proxy.agent_logins import AgentLogin, AgentLogins
from pgguard.proxy.own_login import OTHER_IDENTITY, OwnLogin
from pgguard.proxy.threads import in_thread
from pgguard.telemetry.announcement import Ending

CLAIM_SECONDS: Final = 3
RENEW_SECONDS: Final = 0.75
MAX_CLAIMS: Final = 30  # which outlasts the default retry_cooldown
_CLAIM: Final = "SELECT * FROM pgguard.claim_request($1, $2)"  # the function insists on this text
_RENEW: Final = "SELECT pgguard.renew_claim($1, $2, $3)"

T = TypeVar("T")
log = structlog.get_logger()


@dataclass(frozen=True)
class Result:
    cause: str = ""
    code: str = ""
    receipt: str | None = None


class Claim:
    """Its methods raise psycopg.Error, and the claim then lapses."""

    def __init__(self, logins: AgentLogins, login: AgentLogin) -> None:
        self.request = ""
        self._logins = logins
        self._login = login
        self._secret = secrets.token_hex(32)
        self._count = 0

    async def take(self) -> bool:
        """False if nothing is due, or another replica has it."""
        for request, count in await self._write(_CLAIM, self._secret, str(CLAIM_SECONDS)):
            self.request, self._count = request or "", int(count or 0)
        return bool(self.request)

    async def apply(self, on_client: Callable[[socket.socket, OwnLogin], None]) -> Ending | None:
        """None if there is nothing to announce, as when the try is left to be repeated."""
        renewing = asyncio.create_task(self._keep_renewing())
        try:
            stored = await self._read()
            result = None if stored is None else await self._run(stored, on_client)
            if stored is None or result is None:
                return None
            cause = result.cause
            status = await self._ask(
                lambda ledger: replay.finish(ledger, self.request, cause, self._secret)
            )
        finally:
            renewing.cancel()
        if status == "applied" and result.cause:  # the agent's resend came first
            result = Result(receipt=(await self._read() or stored).receipt)
        if status != "failed" and result.cause:
            return None  # it was withdrawn meanwhile, or another replica has taken over
        if not (result.cause or result.receipt):
            return None
        user, database, _ = self._login
        return Ending(user, database, self.request, stored.headline(), result.receipt, result.code)

    async def _run(
        self, stored: StoredRequest, on_client: Callable[[socket.socket, OwnLogin], None]
    ) -> Result | None:
        if stored.receipt or stored.status not in ("approved", "expired"):
            return Result(receipt=stored.receipt)
        if not stored.is_open:
            return Result("It expired, or was replaced, before pgguard could run it.", "expired")
        if self._count > MAX_CLAIMS:
            return Result(f"pgguard was interrupted in all its {MAX_CLAIMS} tries.", "interrupted")
        user, database, _ = self._login
        try:
            job = await in_thread(lambda: replay.job_of(self.request, stored))
            own = OwnLogin(user, database, stored.asked_under().issuer, stored.principal or Asker())
            profile = self._logins.policy.match(user, database)
            if profile is None or not own.fits(profile):
                raise UnreplayableError(OTHER_IDENTITY)
            with own.listening(on_client) as dsn:
                # A trigger may store the application's name, which is then part of the effect.
                client = Client(dsn, application_name=stored.application)
                tried = await in_thread(lambda: replay.run(client, job))
        except (UnreplayableError, UnguardedError) as error:
            return Result(f"It cannot be replayed, because {error}.", "not_replayable")
        if tried.may_pass and self._count < MAX_CLAIMS:
            log.warning("apply_interrupted", request=self.request, code=tried.code)
            return None
        if tried.cause:
            return Result(tried.cause, tried.code)
        receipt = tried.answer.receipt
        return Result(receipt=receipt.id if receipt else (await self._read() or stored).receipt)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(psycopg.Error):
                await self._write(_RENEW, self.request, self._secret, str(CLAIM_SECONDS))

    async def _read(self) -> StoredRequest | None:
        return await self._ask(lambda each: replay.read_request(each, self.request, self._secret))

    async def _write(self, sql: str, *parameters: str) -> list[tuple[str | None, ...]]:
        def write(ledger: Connection) -> list[tuple[str | None, ...]]:
            with ledger.writing():
                ledger.command("SET LOCAL synchronous_commit = off")  # a lost claim does no harm
                return ledger.fetch(sql, *parameters)

        return await self._ask(write)

    async def _ask(self, question: Callable[[Connection], T]) -> T:
        def ask() -> T:
            with self._logins.connect(self._login) as ledger:
                return question(ledger)

        return await in_thread(ask)
