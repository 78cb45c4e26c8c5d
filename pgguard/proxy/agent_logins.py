"""The agents' logins that the passfile gives the proxy, and brief connections under them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Final, NamedTuple

import psycopg

from pgguard.client.client import Client
from pgguard.client.connection import Connection
from pgguard.policy.file.model import Policy, Profile
from pgguard.policy.file.patterns import is_exact
from pgguard.proxy.passfile import Passfile
from pgguard.proxy.probes import dsn_for
from pgguard.proxy.upstream import Upstream
from pgguard.proxy.upstreams import Upstreams

APPLICATION: Final = "pgguard applier"
CONNECTION_SECONDS: Final = 10.0
MAX_DATABASES: Final = 100
_MAINTENANCE_DATABASES: Final = ("postgres", "template1")
_DATABASES: Final = f"""
    SELECT datname FROM pg_catalog.pg_database
    WHERE datallowconn AND NOT datistemplate AND pg_catalog.has_database_privilege(oid, 'CONNECT')
    ORDER BY oid LIMIT {MAX_DATABASES}"""


class AgentLogin(NamedTuple):
    user: str
    database: str
    upstream: Upstream


def applies(profile: Profile | None) -> bool:
    return bool(profile and profile.apply_approved and profile.asks and profile.mode == "enforce")


class AgentLogins:
    """Under one policy. Its methods block, and raise psycopg.Error."""

    def __init__(self, passfile: Passfile, policy: Policy, upstreams: Upstreams) -> None:
        self.policy = policy
        self._passfile = passfile
        self._profiles = [each for each in policy.profiles if applies(each)]
        self._upstream_of = {each.name: upstreams.of(each.name) for each in self._profiles}

    def named(self, more_databases: Iterable[str] = ()) -> set[AgentLogin]:
        """Those that a restart would find again: each name is in the passfile or the policy."""
        databases = {_text(each.database) for each in self._passfile.entries} | set(more_databases)
        databases |= {name for each in self._profiles for name in each.databases if is_exact(name)}
        found = set()
        for user in self._users():
            for database in databases - {""}:
                profile = self.policy.match(user, database)
                if profile is not None and applies(profile):
                    found.add(AgentLogin(user, database, self._upstream_of[profile.name]))
        return {login for login in found if self._dsns(login)}

    def listers(self) -> list[AgentLogin]:
        """Logins with which to find the databases that a * in the passfile stands for."""
        anywhere = {_text(each.user) for each in self._passfile.entries if each.database is None}
        users = self._users() if "" in anywhere else anywhere
        upstreams = {
            self._upstream_of[each.name]
            for each in self._profiles
            if not all(map(is_exact, each.databases))
        }
        logins = [AgentLogin(user, "postgres", each) for user in users for each in upstreams]
        return [login for login in logins if self._dsns(login)]

    def list_databases(self, lister: AgentLogin) -> list[str]:
        *others, last = [lister._replace(database=name) for name in _MAINTENANCE_DATABASES]
        for login in others:
            try:
                return self._list(login)
            except psycopg.Error as error:
                if is_wrong_password(error):
                    raise
        return self._list(last)

    @contextmanager
    def connect(self, login: AgentLogin) -> Iterator[Connection]:
        """Straight to the primary."""
        failure: psycopg.Error = psycopg.OperationalError("no line of the passfile matches")
        with ExitStack() as stack:
            for dsn in self._dsns(login):
                client = Client(dsn, application_name=APPLICATION, target_session_attrs="primary")
                try:
                    connection = stack.enter_context(client.connect(CONNECTION_SECONDS))
                    break
                except psycopg.OperationalError as error:
                    failure = error
            else:
                raise failure
            yield connection

    def _list(self, login: AgentLogin) -> list[str]:
        with self.connect(login) as connection:
            return [name or "" for (name,) in connection.fetch(_DATABASES)]

    def _users(self) -> set[str]:
        users = {_text(each.user) for each in self._passfile.entries} - {""}
        return users | {name for each in self._profiles for name in each.users if is_exact(name)}

    def _dsns(self, login: AgentLogin) -> list[str]:
        dsns = []
        for host in sorted(login.upstream.hosts, key=lambda h: (bool(h.fault), bool(h.standby))):
            password = self._passfile.password(host.name, host.port, login.database, login.user)
            if password is not None:
                who = {"user": login.user, "dbname": login.database, "password": _text(password)}
                dsns.append(dsn_for(host, who))
        return dsns


def is_wrong_password(error: psycopg.Error) -> bool:
    return "authentication failed" in str(error)  # libpq gives no SQLSTATE for a login


def _text(field: bytes | None) -> str:
    return (field or b"").decode(errors="replace")
