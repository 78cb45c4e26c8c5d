"""Who is signed in. Each holds a Postgres connection of their own, and ends with it.

The console never connects a second time, so it has no person's password to keep. Someone who signs
in by OpenID gets a connection of the console's own role, which is told who they are.
"""

import asyncio
import json
import re
import secrets
import shlex
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Final

import psycopg

from pgguard.approvals import approvers, people
from pgguard.schema.admin import LedgerError
from pgguard.wire import libpq

APPLICATION: Final = "pgguard console"
LIFETIME: Final = 12 * 3600
MAX_LOGINS: Final = 50
MAX_LOGINS_PER_ROLE: Final = 5
MAX_GUESSES: Final = 5
GUESS_SECONDS: Final = 60
MAX_GUESSERS: Final = 10_000
CONNECTION: Final = {"keepalives_idle": "30", "tcp_user_timeout": "15000"}
SET_UP: Final = """
    SET statement_timeout = '60s'; SET idle_session_timeout = 0; SET DateStyle = ISO;
    SET default_transaction_read_only = off
"""
NAME_PERSON: Final = "SELECT pg_catalog.set_config('pgguard.person', %s, false)"


class Refused(Exception):
    """The message is for the person at the sign-in form."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Person:
    """Someone whom the identity provider has signed in."""

    subject: str
    email: str | None
    groups: list[str]

    def __str__(self) -> str:
        return self.email or self.subject


@dataclass
class SignIn:
    connection: psycopg.Connection[Any]
    user: str
    database: str
    person: Person | None = None
    cookie: str = field(default_factory=secrets.token_urlsafe)
    form_token: str = field(default_factory=secrets.token_urlsafe)
    began: float = field(default_factory=time.monotonic)
    active: float = field(default_factory=time.monotonic)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    notice: tuple[str, str] | None = None  # its tone and its text, for the next page
    trial: object = None  # the latest plan of an undo or a restore, for the page that shows it

    @property
    def name(self) -> str:
        return str(self.person or self.user)


def connect(server: Mapping[str, str], user: str, password: str, database: str) -> SignIn:
    if not (user and password and database):  # libpq would fall back on this process's own
        raise Refused(400, "Give a role, its password and a database.")
    login = {"user": user, "password": password, "dbname": database}
    ours = {"application_name": APPLICATION}
    conninfo = psycopg.conninfo.make_conninfo(**(CONNECTION | dict(server) | login | ours))
    try:
        connection = libpq.connect(conninfo, autocommit=True)
    except psycopg.Error as error:
        # libpq gives no SQLSTATE for a failed login, only the server's words after its own.
        if reason := str(error).partition("FATAL:")[2].strip().partition("\n")[0]:
            raise Refused(403, f"Postgres refused the sign-in: {reason}.") from None
        if re.search("certificate|revocation list|sslmode|SSL (error|was required)", str(error)):
            raise Refused(
                503, "The console cannot set up TLS with Postgres. Its log has the cause."
            ) from error
        raise Refused(
            503, "Postgres does not answer. Try again in a moment, or check that it is running."
        ) from error
    try:
        if not connection.pgconn.used_password:
            raise Refused(
                403,
                "Postgres did not check that password, so anyone could sign in as this role."
                " Make pg_hba.conf ask the console's address for one.",
            )
        connection.execute(SET_UP)
        return admit(SignIn(connection, user, database))
    except BaseException:
        connection.close()
        raise


def connect_for(person: Person, own_login: Mapping[str, str]) -> SignIn:
    conninfo = CONNECTION | dict(own_login) | {"application_name": APPLICATION}
    try:
        connection = libpq.connect(psycopg.conninfo.make_conninfo(**conninfo), autocommit=True)
    except psycopg.Error as error:
        raise Refused(
            503, "The console cannot log in to Postgres. Its log has the cause."
        ) from error
    try:
        connection.execute(SET_UP)
        connection.execute(NAME_PERSON, [json.dumps(asdict(person))])
        return admit(SignIn(connection, connection.info.user, connection.info.dbname, person))
    except BaseException:
        connection.close()
        raise


def admit(sign_in: SignIn) -> SignIn:
    """Before each page, so that whoever is taken off the list, or paused, is out at once."""
    connection, person = sign_in.connection, sign_in.person
    try:
        allowed = approvers.is_approver(connection)
    except LedgerError as error:
        raise Refused(403, f"The console cannot work here, because {error}.") from None
    user = connection.info.user
    if not allowed:
        raise Refused(
            403,
            f"{user} is not an approver in {connection.info.dbname}. Ask the ledger's owner to run:"
            f" pgguard approvers add {user}",
        )
    if person and not people.is_approver(connection):
        how = f"--email {shlex.quote(person.email)}" if person.email else "--group GROUP"
        raise Refused(
            403,
            f"{person} is not an approver in {connection.info.dbname}. Ask the ledger's owner to"
            f" run: pgguard approvers add {how}",
        )
    query = "SELECT FROM pg_catalog.pg_roles WHERE rolname = session_user AND rolcanlogin"
    if not connection.execute(query).rowcount:
        raise Refused(403, f"{user} may no longer log in to Postgres.")
    return sign_in


class SignIns:
    def __init__(self, idle_timeout: float) -> None:
        self._idle_timeout = idle_timeout
        self._by_cookie: dict[str, SignIn] = {}
        self._leaving: list[SignIn] = []
        self._guesses: dict[tuple[str, str], list[float]] = {}

    def find(self, cookie: str) -> SignIn | None:
        self.sweep()
        return self._by_cookie.get(cookie)

    def add(self, login: SignIn) -> None:
        """Past a limit, whoever has been idle longest makes room."""
        everyone = sorted(self._by_cookie.values(), key=lambda each: each.active)
        same = [each for each in everyone if each.name == login.name]
        if len(same) >= MAX_LOGINS_PER_ROLE:
            self.end(same[0])
        elif len(everyone) >= MAX_LOGINS:
            self.end(everyone[0])
        self._by_cookie[login.cookie] = login

    def end(self, login: SignIn) -> None:
        if self._by_cookie.pop(login.cookie, None):
            self._leaving.append(login)
        self._close_unused()

    def end_all(self) -> None:
        for login in list(self._by_cookie.values()):
            self.end(login)

    def sweep(self) -> None:
        now = time.monotonic()
        for login in list(self._by_cookie.values()):
            if now - login.active > self._idle_timeout or now - login.began > LIFETIME:
                self.end(login)
        self._close_unused()

    def _close_unused(self) -> None:
        for login in [each for each in self._leaving if not each.turn.locked()]:
            self._leaving.remove(login)
            login.connection.close()

    def guess(self, address: str, user: str) -> None:
        """Counts a sign-in before it is tried, so that a burst cannot pass the limit."""
        now, key = time.monotonic(), (address, user[:63])
        recent = [at for at in self._guesses.pop(key, []) if now - at < GUESS_SECONDS]
        self._guesses[key] = recent
        if len(self._guesses) > MAX_GUESSERS:
            del self._guesses[next(iter(self._guesses))]
        if len(recent) >= MAX_GUESSES:
            raise Refused(429, "Too many failed sign-ins for this role. Wait a minute.")
        recent.append(now)

    def forgive(self, address: str, user: str) -> None:
        self._guesses.pop((address, user[:63]), None)
