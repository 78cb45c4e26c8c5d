"""A server's URL, read by libpq itself."""

import re
from dataclasses import dataclass
from typing import Final

MAX_HOSTS: Final = 32
SSL_MODES: Final = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
TARGETS: Final = ("any", "read-write", "read-only", "primary", "standby", "prefer-standby")
TLS_VERSIONS: Final = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
# The options besides host and port, each with the variable that libpq reads in its absence.
VARIABLES: Final = {
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcrl": "PGSSLCRL",
    "sslcrldir": "PGSSLCRLDIR",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "connect_timeout": "PGCONNECT_TIMEOUT",
}
_CHOICES: Final = {
    "sslmode": SSL_MODES,
    "target_session_attrs": TARGETS,
    "ssl_min_protocol_version": TLS_VERSIONS,
}
_UNKNOWN_OPTION: Final = re.compile(r'invalid URI query parameter: "(\w+)"')


@dataclass(frozen=True)
class ServerUrl:
    hosts: list[tuple[str, int]]
    options: dict[str, str]


def parse(text: str, form: str) -> dict[str, str]:
    """Raises ValueError, which unlike libpq never quotes the text: it might hold a password."""
    # Loading libpq takes a tenth of a second, which most commands have no need to spend.
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    try:
        return {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except (ProgrammingError, UnicodeError) as error:
        if unknown := _UNKNOWN_OPTION.search(str(error)):
            raise _unknown_option(unknown[1]) from None
        raise ValueError(f"write it as {form}") from None


def parse_url(url: str) -> ServerUrl:
    """Raises ValueError."""
    form = "postgresql://HOST:PORT"
    if not url.startswith(("postgresql://", "postgres://")) or "\0" in url:
        raise ValueError(f"write it as {form}")
    options = parse(url.replace(" ", "%20"), form)
    if "user" in options or options.pop("dbname", "").strip("/"):
        raise ValueError("leave out the user, password and database: clients bring their own")
    hosts = _pair(options.pop("host", "").split(","), options.pop("port", "").split(","))
    if unknown := options.keys() - VARIABLES.keys():
        raise _unknown_option(min(unknown))
    for name, value in options.items():
        check_option(name, value)
    return ServerUrl(hosts, options)


def check_option(name: str, value: str) -> None:
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES[name])}")
    if name == "connect_timeout" and not re.fullmatch(r"[0-9]{1,5}", value):
        raise ValueError("connect_timeout must be a whole number of seconds")


def check_host(host: str) -> None:
    try:
        host.encode("idna")  # as the resolver will
    except UnicodeError:
        raise ValueError("its host name is not valid") from None


def _pair(names: list[str], ports: list[str]) -> list[tuple[str, int]]:
    if len(names) > MAX_HOSTS:
        raise ValueError(f"it may name at most {MAX_HOSTS} hosts")
    if len(ports) == 1:
        ports *= len(names)
    if len(ports) != len(names):
        raise ValueError("give one port, or one for each host")
    hosts = []
    for name, port in zip(names, [port or "5432" for port in ports], strict=True):
        if not name or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            raise ValueError("each server needs a host, and a port from 1 to 65535")
        if not name.startswith("/"):
            check_host(name)
        hosts.append((name, int(port)))
    return list(dict.fromkeys(hosts))


def _unknown_option(name: str) -> ValueError:
    return ValueError(f"unknown option {name!r}; it takes host, port, {', '.join(VARIABLES)}")
