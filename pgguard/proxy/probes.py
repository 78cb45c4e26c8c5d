"""Asks a host whether it takes logins, as pg_isready does, and if it may, what its role is."""

import asyncio
from collections.abc import Mapping
from contextlib import closing

import psycopg

from pgguard.proxy.channel import Channel, Disconnected
from pgguard.proxy.host import Host, Unreachable
from pgguard.proxy.server_login import CANNOT_CONNECT_NOW, fault_in
from pgguard.wire import backend, conninfo, frontend, libpq
from pgguard.wire.errors import Error
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import Startup

USER = "pgguard_probe"
DATABASE = "postgres"
APPLICATION = "pgguard probe"
_LOGIN_OPTIONS = ("user", "password", "passfile", "dbname")
_AUTHENTICATED = backend.Authentication.build(method=backend.AUTHENTICATION_OK, data=b"")


class ProbeLoginFailed(Exception):
    pass


def parse_login(text: str) -> dict[str, str]:
    login = conninfo.parse(text, "'user=NAME dbname=NAME'")
    if "user" not in login or login.keys() - _LOGIN_OPTIONS:
        raise ValueError(f"it needs a user, and takes only {', '.join(_LOGIN_OPTIONS)}")
    return login


async def probe(host: Host, login: Mapping[str, str] | None = None) -> None:
    """Leaves what it finds in `host`. Raises ProbeLoginFailed."""
    names = {"user": USER, "dbname": DATABASE, **(login or {})}
    try:
        async with asyncio.timeout(host.patience):
            await _knock(host, names["user"], names["dbname"])
    except TimeoutError:
        host.found_down(str(host.silence()))
    except (Unreachable, Disconnected, ProtocolError) as error:
        host.found_down(str(error))
    else:
        host.found_up()
        if login is not None:
            host.found_up(await asyncio.to_thread(_is_standby, dsn_for(host, login)))


async def _knock(host: Host, user: str, database: str) -> None:
    """Any answer but 57P03 is that of a server which takes logins, a refusal included."""
    names = {"user": user, "database": database, "application_name": APPLICATION}
    startup = Startup(0, {name.encode(): value.encode() for name, value in names.items()})
    with closing(await host.connect(host.tls_attempts[0])) as server:
        await server.write(startup.build())
        answer = await server.read_message()
        if answer == _AUTHENTICATED:
            await _leave(server)
        elif answer[:1] == b"E":
            error = Error.parse(answer)
            if error.sqlstate == CANNOT_CONNECT_NOW:
                raise Unreachable(fault_in(error))
        elif answer[:1] != b"R":
            raise ProtocolError("it does not speak the Postgres protocol")


async def _leave(server: Channel) -> None:
    while (tag := (await server.read_message())[:1]) != b"E":
        if tag == b"Z":
            await server.write(frontend.Terminate.build())
            return


def dsn_for(host: Host, login: Mapping[str, str]) -> str:
    options: dict[str, str | int] = {
        **host.options,
        "dbname": DATABASE,
        **login,
        "host": host.name,
        "port": host.port,
        "target_session_attrs": "any",
        "connect_timeout": max(round(host.patience), 2),
        "application_name": APPLICATION,
    }
    return psycopg.conninfo.make_conninfo("", **options)


def _is_standby(dsn: str) -> bool:
    try:
        with libpq.connect(dsn, autocommit=True) as connection:
            if reported := connection.info.parameter_status("in_hot_standby"):
                return reported == "on"
            # A pooler may not report it.
            return connection.execute("SELECT pg_catalog.pg_is_in_recovery()").fetchone() == (True,)
    except psycopg.Error as error:
        raise ProbeLoginFailed(str(error).partition("\n")[0]) from None
