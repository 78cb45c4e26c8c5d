"""How the proxy's own client gets a session: on a loopback port that is open for one request."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from psycopg.conninfo import make_conninfo

from pgguard.client.replay import Asker
from pgguard.policy.decide.principal import Principal
from pgguard.policy.file.identity import PLACEHOLDER
from pgguard.policy.file.model import Profile
from pgguard.proxy.channel import Channel
from pgguard.proxy.startup import StartupRequest, reject
from pgguard.wire import backend, frontend

LOOPBACK = "127.0.0.1"
OTHER_IDENTITY = "the policy has changed how its login is identified since it was asked for"
_ASK = backend.Authentication.build(method=backend.AUTHENTICATION_CLEARTEXT, data=b"")
# So that no PG* variable of the proxy's, which is meant for its upstream, applies here.
_PLAIN = {
    "sslmode": "disable",
    "sslrootcert": "",
    "gssencmode": "disable",
    "channel_binding": "disable",
    "target_session_attrs": "any",
    "options": "",
}


class OwnLogin:
    """Admits whoever has its password, as the principal that made one request."""

    def __init__(self, user: str, database: str, issuer: str, asker: Asker) -> None:
        self._user = user
        self._database = database
        self._issuer = issuer
        self._asker = asker
        self._password = secrets.token_hex(32)

    def fits(self, profile: Profile) -> bool:
        """Whether today's policy could have made that principal."""
        pinned, wanted = self._asker.pinned, profile.settings or {}
        if (profile.issuer or "") != self._issuer or pinned.keys() != wanted.keys():
            return False
        fixed = [name for name, value in wanted.items() if not PLACEHOLDER.search(value)]
        has_subject = bool(self._asker.subject) == bool(profile.issuer)
        return has_subject and all(pinned[name] == wanted[name] for name in fixed)

    def principal(self, profile: Profile) -> Principal:
        if not self.fits(profile):
            raise reject("invalid_token", "28000", OTHER_IDENTITY)
        pinned = tuple(sorted(self._asker.pinned.items()))
        return Principal(self._user, self._asker.subject or "", pinned)

    async def authenticate(self, client: Channel, startup: StartupRequest) -> None:
        await client.write(_ASK)
        expected = frontend.Password.build(password=self._password.encode())
        knows = hmac.compare_digest(await client.read_message(), expected)
        if not knows or (startup.user, startup.database) != (self._user, self._database):
            raise reject("authentication_failed", "28P01", "this port is for pgguard's own use")

    @contextmanager
    def listening(self, on_client: Callable[[socket.socket, "OwnLogin"], None]) -> Iterator[str]:
        """Gives the DSN. The proxy's public port may be shared with another process."""
        loop = asyncio.get_running_loop()
        with socket.create_server((LOOPBACK, 0)) as listener:

            def accept() -> None:
                with suppress(OSError):
                    on_client(listener.accept()[0], self)

            listener.setblocking(False)
            loop.add_reader(listener.fileno(), accept)
            try:
                where = {"host": LOOPBACK, "hostaddr": LOOPBACK, "port": listener.getsockname()[1]}
                who = {"user": self._user, "dbname": self._database, "password": self._password}
                yield make_conninfo("", **where, **who, **_PLAIN)
            finally:
                loop.remove_reader(listener.fileno())
