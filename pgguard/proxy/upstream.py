"""The servers that one URL names, and which of them a login should go to."""

import os
from typing import NamedTuple

from pgguard.proxy import clock
from pgguard.proxy.host import Host
from pgguard.telemetry.health import HostHealth, UpstreamHealth
from pgguard.wire.conninfo import VARIABLES, check_option, parse_url

# How long a login's word on a server's role can hold the replica unready. An unready replica gets
# no logins, and so would never hear of a promotion.
ROLE_SECONDS = 15.0
MAX_READ_ONLY_LOGINS = 1000
# libpq would enforce these on the connection, and pgguard does not.
IGNORED_VARIABLES = (
    "PGCHANNELBINDING",
    "PGGSSENCMODE",
    "PGREQUIREAUTH",
    "PGREQUIREPEER",
    "PGSERVICE",
    "PGSSLCERT",
    "PGSSLCERTMODE",
    "PGSSLMAXPROTOCOLVERSION",
)
_UNFIT_STATE = {"read-write": "standby", "primary": "standby", "standby": "primary"}

Who = tuple[str, str]  # a user and a database


class ServerKind(NamedTuple):
    """What a login found. A role or a database can be read-only by default on a primary."""

    standby: bool
    read_only: bool

    def __str__(self) -> str:
        return "a standby" if self.standby else "read-only" if self.read_only else "a primary"


class Upstream:
    def __init__(self, url: str) -> None:
        """Raises ValueError, which never quotes the URL: it might hold a password."""
        parsed = parse_url(url)
        options = _from_environment(parsed.options) | parsed.options
        is_system = options.get("sslrootcert") == "system"
        options.setdefault("sslmode", "verify-full" if is_system else "prefer")
        if is_system and options["sslmode"] != "verify-full":
            raise ValueError("sslrootcert=system needs sslmode=verify-full")
        self.url = url
        self.target = options.get("target_session_attrs", "any")
        self.hosts = [Host(name, port, options) for name, port in parsed.hosts]
        self._read_only_at: dict[tuple[Host, Who], float] = {}

    def __str__(self) -> str:
        return ",".join(map(str, self.hosts))

    def reload_trust(self) -> None:
        """Raises ValueError, and then changes nothing."""
        for host, context in [(host, host.load_trust()) for host in self.hosts]:
            host.tls = context

    def suits(self, role: ServerKind) -> bool:
        match self.target:
            case "read-write":
                return not role.read_only
            case "read-only":
                return role.read_only
            case "primary":
                return not role.standby
            case "standby" | "prefer-standby":
                return role.standby
        return True

    def learn(self, host: Host, who: Who | None, role: ServerKind) -> None:
        """`who` is None where the client chose its own default, which says nothing of the host."""
        host.found_up(role.standby)
        if who is not None and self.target in ("read-write", "read-only"):
            self._read_only_at.pop((host, who), None)
            if role.read_only and not role.standby:
                self._read_only_at[host, who] = clock.now()
                if len(self._read_only_at) > MAX_READ_ONLY_LOGINS:
                    del self._read_only_at[next(iter(self._read_only_at))]

    def candidates(self, who: Who) -> list[Host]:
        """Every host, the likeliest first. What is known may be stale, so none is left out."""
        if len(self.hosts) == 1:
            return self.hosts
        return sorted(self.hosts, key=lambda host: self._rank(host, who))

    def _rank(self, host: Host, who: Who) -> tuple[int, float]:
        if host.fault:
            return 3, 0
        if self.target == "any":
            return 0, 0
        if host.standby is None:
            return 1, 0
        read_only_at = self._read_only_at.get((host, who), 0.0)
        if self.suits(ServerKind(host.standby, host.standby or bool(read_only_at))):
            return 0, 0
        return 2, read_only_at or host.role_seen  # the oldest news first

    def health(self, serves_writers: bool) -> UpstreamHealth:
        hosts = [HostHealth(str(host), _state(host), host.fault) for host in self.hosts]
        up = [host for host in self.hosts if not host.fault]
        if not up:
            causes = "; ".join(f"{host}: {host.fault}" for host in self.hosts)
            return UpstreamHealth(str(self), hosts, False, f"Postgres is unreachable ({causes})")
        if self.target == "any":
            wrong = up[:1] if serves_writers and up[0].standby else []
            reason = "the policy lets agents write"
        else:
            states = {_state(host) for host in up}
            wrong = up if states == {_UNFIT_STATE.get(self.target)} else []
            reason = f"target_session_attrs is {self.target}"
        if not wrong:
            return UpstreamHealth(str(self), hosts, True, "")
        where = ",".join(map(str, wrong))
        role = "a standby" if wrong[0].standby else "a primary"
        if all(clock.now() - host.role_seen < ROLE_SECONDS for host in wrong):
            return UpstreamHealth(
                str(self), hosts, False, f"Postgres at {where} is {role}, and {reason}"
            )
        problem = f"Postgres at {where} was {role} at the last login, and {reason}"
        return UpstreamHealth(str(self), hosts, True, problem)


def ignored_variables() -> list[str]:
    lenient = ("", "disable", "allow", "prefer")
    return [name for name in IGNORED_VARIABLES if os.environ.get(name, "") not in lenient]


def _from_environment(given: dict[str, str]) -> dict[str, str]:
    options = {}
    if os.environ.get("PGREQUIRESSL", "").startswith("1"):
        options["sslmode"] = "require"
    for name, variable in VARIABLES.items():
        if name not in given and (value := os.environ.get(variable)):
            try:
                check_option(name, value)
            except ValueError as error:
                raise ValueError(f"{variable}: {error}") from None
            options[name] = value
    return options


def _state(host: Host) -> str:
    if host.fault:
        return "down"
    return "up" if host.standby is None else "standby" if host.standby else "primary"
