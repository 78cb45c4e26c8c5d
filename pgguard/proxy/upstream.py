"""The server: its URL, and new connections to it."""

import asyncio
import ipaddress
import socket
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pgguard.proxy.channel import Channel, Disconnected
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import Cancel, Negotiation

ALPN = "postgresql"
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
_OPTIONS = ("host", "port", "sslmode", "sslrootcert")


class Unreachable(Exception):
    pass


def check_host(host: str) -> None:
    try:
        host.encode("idna")  # as the resolver will
    except UnicodeError:
        raise ValueError("its host name is not valid") from None


class Upstream:
    def __init__(self, url: str) -> None:
        """Raises ValueError, which never quotes the URL: it might hold a password."""
        parts = urlsplit(url)
        if parts.scheme not in ("postgresql", "postgres"):
            raise ValueError("write it as postgresql://HOST:PORT")
        if "@" in parts.netloc or parts.path.strip("/"):
            raise ValueError("leave out the user, password and database: clients bring their own")
        # To libpq a plus sign is not a space.
        options = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        if unknown := options.keys() - _OPTIONS:
            raise ValueError(f"unknown option {min(unknown)!r}; it takes {', '.join(_OPTIONS)}")
        self.host = options.get("host") or unquote(parts.hostname or "")
        port = options.get("port") or parts.netloc.rpartition("]")[2].partition(":")[2] or "5432"
        if not self.host or "," in self.host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError("it needs one host, and a port from 1 to 65535")
        self.port = int(port)
        self._root = options.get("sslrootcert", "")
        self._mode = options.get("sslmode", "verify-full" if self._root == "system" else "prefer")
        if self._mode not in TLS_ATTEMPTS:
            raise ValueError(f"sslmode must be one of {', '.join(TLS_ATTEMPTS)}")
        if self._root == "system" and self._mode != "verify-full":
            raise ValueError("sslrootcert=system needs sslmode=verify-full")
        self._is_local = self.host.startswith("/")
        if not self._is_local:
            check_host(self.host)
        self.tls_attempts = (False,) if self._is_local else TLS_ATTEMPTS[self._mode]
        self.tls = self.load_roots()

    def __str__(self) -> str:
        if self._is_local:
            return f"{self.host}/.s.PGSQL.{self.port}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def load_roots(self) -> ssl.SSLContext:
        """As in libpq, a root certificate that exists is used whatever the mode."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols([ALPN])
        context.check_hostname = self._mode == "verify-full"
        root = Path(self._root or "~/.postgresql/root.crt")
        try:
            if self._root == "system":
                context.load_default_certs()
            else:
                context.load_verify_locations(root.expanduser())
        except (OSError, RuntimeError) as error:
            if self._root or self._mode.startswith("verify"):
                raise ValueError(f"cannot read the root certificate {root}: {error}") from None
            context.verify_mode = ssl.CERT_NONE
        return context

    async def connect(self, with_tls: bool) -> Channel:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await self._open_secured() if with_tls else await self._open()
        except TimeoutError:
            raise Unreachable(f"no answer in {CONNECT_SECONDS:g}s") from None
        except (OSError, Disconnected, ProtocolError) as error:
            raise Unreachable(str(error)) from None

    async def probe(self) -> None:
        """Raises Unreachable. Where every login needs TLS, so does this."""
        (await self.connect(all(self.tls_attempts))).close()

    async def cancel(self, request: Cancel) -> None:
        """Returns when the server has acted on it, which it shows by closing the connection."""
        channel = await self.connect(self.tls_attempts[0])
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await channel.write(request.build())
                await channel.read(1)
        except (TimeoutError, Disconnected):
            pass
        finally:
            channel.close()

    async def _open_secured(self) -> Channel:
        is_optional = False in self.tls_attempts
        channel = await self._open()
        try:
            await channel.write(Negotiation.TLS.value)
            answer = await channel.read(1)
            if answer == b"S":
                await channel.start_tls(self.tls, self.host)
            elif answer != b"N":
                raise ProtocolError("it did not answer the request for TLS")
            elif not is_optional:
                raise ProtocolError(f"it does not offer TLS, and sslmode is {self._mode}")
        except BaseException as error:
            channel.close()
            if not (is_optional and isinstance(error, Disconnected)):
                raise
            return await self._open()
        return channel

    async def _open(self) -> Channel:
        failure = OSError("its name has no address")
        addresses = await self._addresses()
        for family, address in addresses:
            try:
                # An address that stays silent must leave time for the others.
                async with asyncio.timeout(CONNECT_SECONDS / len(addresses)):
                    return await _dial(family, address)
            except OSError as error:
                failure = error
        raise failure

    async def _addresses(self) -> list[tuple[int, Any]]:
        """Looked up anew each time, so that a failover by DNS takes effect."""
        if self._is_local:
            return [(socket.AF_UNIX, str(self))]
        try:
            version = ipaddress.ip_address(self.host).version
        except ValueError:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            return [(family, address) for family, _, _, _, address in found]
        return [(socket.AF_INET if version == 4 else socket.AF_INET6, (self.host, self.port))]


async def _dial(family: int, address: Any) -> Channel:
    channel = Channel(socket.socket(family))
    try:
        await asyncio.get_running_loop().sock_connect(channel.socket, address)
    except BaseException:
        channel.close()
        raise
    return channel
