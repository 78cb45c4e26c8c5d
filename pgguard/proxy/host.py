"""One of an upstream's servers: new connections to it, and what they have shown."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Mapping
from typing import Any

from pgguard.proxy import clock, trust
from pgguard.proxy.channel import Channel, Disconnected
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import Cancel, Negotiation

CONNECT_SECONDS = 5.0
# Whether to ask for TLS on the first connection and, if the server rejects that, on a second.
TLS_ATTEMPTS = {
    "disable": (False,),
    "allow": (False, True),
    "prefer": (True, False),
    "require": (True,),
    "verify-ca": (True,),
    "verify-full": (True,),
}

Route = tuple[int, Any]  # an address family, and an address in it


class Unreachable(Exception):
    pass


class Host:
    def __init__(self, name: str, port: int, options: Mapping[str, str]) -> None:
        self.name = name
        self.port = port
        self.options = options
        self.patience = float(options.get("connect_timeout", 0)) or CONNECT_SECONDS
        self._is_local = name.startswith("/")
        self._address = trust.as_address(name)
        self.tls_attempts = (False,) if self._is_local else TLS_ATTEMPTS[options["sslmode"]]
        self.tls = self.load_trust()
        self.fault = ""  # why it takes no logins, if it does not
        self.standby: bool | None = None  # Postgres tells only those who have logged in
        self.role_seen = 0.0
        self.on_change: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        if self._is_local:
            return f"{self.name}/.s.PGSQL.{self.port}"
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"

    def load_trust(self) -> ssl.SSLContext | None:
        return trust.client_context(self.options, self.name) if any(self.tls_attempts) else None

    def found_down(self, fault: str) -> None:
        self.standby = None  # it may come back as either
        if fault != self.fault:
            self.fault = fault
            self.on_change()

    def found_up(self, standby: bool | None = None) -> None:
        has_news = bool(self.fault) or standby not in (None, self.standby)
        self.fault = ""
        if standby is not None:
            self.standby, self.role_seen = standby, clock.now()
        if has_news:
            self.on_change()

    async def connect(self, with_tls: bool, route: Route | None = None) -> Channel:
        try:
            async with asyncio.timeout(self.patience):
                return await self._open_secured(route) if with_tls else await self._open(route)
        except TimeoutError:
            raise self.silence() from None
        except (OSError, Disconnected, ProtocolError) as error:
            raise Unreachable(str(error)) from None

    def silence(self) -> Unreachable:
        return Unreachable(f"no answer in {self.patience:g}s")

    async def cancel(self, request: Cancel, route: Route | None = None) -> None:
        """Returns when the server has acted on it, which it shows by closing the connection.

        If it cannot be sent, the session's own deadline, or the client's, deals with that.
        """
        try:
            channel = await self.connect(self.tls_attempts[0], route)
        except Unreachable:
            return
        try:
            async with asyncio.timeout(self.patience):
                await channel.write(request.build())
                await channel.read(1)
        except (TimeoutError, Disconnected):
            pass
        finally:
            channel.close()

    async def _open_secured(self, route: Route | None) -> Channel:
        is_optional = False in self.tls_attempts
        channel = await self._open(route)
        try:
            await channel.write(Negotiation.TLS.value)
            answer = await channel.read(1)
            if answer == b"S":
                await self._start_tls(channel)
            elif answer != b"N":
                raise ProtocolError("it did not answer the request for TLS")
            elif not is_optional:
                mode = self.options["sslmode"]
                raise ProtocolError(f"it does not offer TLS, and sslmode is {mode}")
        except BaseException as error:
            channel.close()
            if not (is_optional and isinstance(error, Disconnected)):
                raise
            return await self._open(route)
        return channel

    async def _start_tls(self, channel: Channel) -> None:
        assert self.tls is not None
        await channel.start_tls(self.tls, self.name)
        if self._address is not None and self.options["sslmode"] == "verify-full":
            assert channel.tls is not None
            if not trust.names_address(channel.tls.getpeercert() or {}, self._address):
                raise ProtocolError(f"certificate verify failed: it is not valid for {self.name}")

    async def _open(self, route: Route | None) -> Channel:
        *others, last = [route] if route else await self._routes()
        for other in others:
            try:
                # An address that stays silent must leave time for the rest.
                async with asyncio.timeout(self.patience / (len(others) + 1)):
                    return await _dial(other)
            except OSError:
                continue
        return await _dial(last)

    async def _routes(self) -> list[Route]:
        """Looked up anew each time, so that a failover by DNS takes effect."""
        if self._is_local:
            return [(socket.AF_UNIX, str(self))]
        if self._address is not None:
            family = socket.AF_INET if self._address.version == 4 else socket.AF_INET6
            return [(family, (self.name, self.port))]
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.name, self.port, type=socket.SOCK_STREAM)
        return [(family, address) for family, _, _, _, address in found]


async def _dial(route: Route) -> Channel:
    channel = Channel(socket.socket(route[0]), is_tcp=route[0] != socket.AF_UNIX)
    try:
        await channel.connect(route)
    except BaseException:
        channel.close()
        raise
    return channel
