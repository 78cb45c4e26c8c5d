"""A client's first packets: encryption, and who it says it is."""

import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass

from pgguard.policy.decide.own_path import hiding
from pgguard.policy.decide.pins import other_search_path
from pgguard.policy.decide.refusal import SQLSTATES, Rule
from pgguard.policy.decide.scope import settings_in
from pgguard.proxy.channel import Channel
from pgguard.proxy.trust import ALPN
from pgguard.sql.keys import KEY_SETTING, key_problem
from pgguard.wire.errors import CONSTRAINT, Error
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import (
    TLS_HANDSHAKE,
    Cancel,
    Negotiation,
    Startup,
    packet_size,
    parse_packet,
)

NAME_BYTES = 63  # Postgres reads no more of a user, database or application name
_KEY_NAME = KEY_SETTING.encode()
_NEGOTIATIONS = frozenset(Negotiation)
_OFF = (b"0", b"off", b"false", b"no")
# Postgres splits `options` at spaces, unless a backslash precedes them.
_WORD = re.compile(rb"(?:\\.|[^\s\\])+", re.DOTALL)
_KEY_OPTION = re.compile(rb"(-c|--)?pgguard\.key(?:=(.*))?", re.IGNORECASE | re.DOTALL)
_PATH_OPTION = re.compile(rb"(?:-c|--)?search[-_]path=(.*)", re.IGNORECASE | re.DOTALL)


class Rejected(Exception):
    """A login that ends here. `reason` is a metric's label, so it never holds the client's text."""

    def __init__(self, reason: str, error: Error, cause: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.error = error
        self.cause = cause  # for the log, where the reason does not say enough


def reject(reason: str, sqlstate: str, message: str, cause: str = "") -> Rejected:
    return Rejected(reason, Error.new(sqlstate, f"pgguard: {message}".encode(), fatal=True), cause)


@dataclass(frozen=True)
class StartupRequest:
    packet: Startup  # as the server is to get it
    user: str
    database: str
    application_name: str
    key: str
    settings: dict[str, str]  # all that it sets
    search_path: str | None


async def read_first_packet(client: Channel, tls: ssl.SSLContext | None) -> Startup | Cancel:
    offered = set(_NEGOTIATIONS)
    if tls is not None and await client.peek() == TLS_HANDSHAKE:
        await client.start_tls(tls)
        if client.tls is None or client.tls.selected_alpn_protocol() != ALPN:
            raise ProtocolError("direct TLS needs the ALPN protocol postgresql")
        offered.clear()
    while True:
        prefix = await client.read(4)
        packet = parse_packet(prefix + await client.read(packet_size(prefix) - 4))
        if not isinstance(packet, Negotiation):
            return packet
        if packet not in offered:
            raise ProtocolError("encryption was negotiated twice")
        if client.unread:
            raise ProtocolError("unencrypted bytes followed a request for encryption")
        offered.remove(packet)
        if packet is Negotiation.TLS and tls is not None:
            await client.write(b"S")
            await client.start_tls(tls)
            offered.clear()
        else:
            await client.write(b"N")


def parse_startup(startup: Startup) -> StartupRequest:
    parameters = dict(startup.parameters)
    user = parameters.get(b"user", b"")
    if not user:
        raise reject("protocol_error", "28000", "the startup packet names no user")
    if parameters.get(b"replication", b"0").lower() not in _OFF:
        raise reject("replication", "0A000", "replication connections must go to Postgres directly")
    key = _take_key(parameters)
    return StartupRequest(
        Startup(startup.minor, parameters),
        _name(user),
        _name(parameters.get(b"database") or user),
        _name(parameters.get(b"application_name", b"")),
        key,
        _settings(parameters),
        _search_path(parameters),
    )


def _search_path(parameters: dict[bytes, bytes]) -> str | None:
    """As in Postgres, the last mention wins, and a parameter wins over `options`."""
    words = [_unescape(word) for word in _WORD.findall(parameters.get(b"options", b""))]
    values = [match[1] for word in words if (match := _PATH_OPTION.fullmatch(word))]
    values += [parameters[name] for name in parameters if name.lower() == b"search_path"]
    return values[-1].decode(errors="replace") if values else None


def _unescape(word: bytes) -> bytes:
    return re.sub(rb"\\(.)", rb"\1", word, flags=re.DOTALL)


def require_pinned_path(startup: StartupRequest, pinned: tuple[str, ...], own: list[str]) -> None:
    asked = startup.search_path
    if refusal := other_search_path(pinned, () if asked is None else (asked,)):
        advice = "Connect again without search_path in the DSN."
        raise refused("search_path", refusal.rule, refusal.happened, advice)
    if problem := hiding(pinned, own):
        raise refused("search_path", Rule.NOT_ALLOWED, *problem)


def require_unpinned(startup: StartupRequest, pinned: Iterable[str]) -> None:
    if name := next((name for name in pinned if name in startup.settings), None):
        happened = f"The policy pins {name}, and the DSN sets it."
        advice = f"Connect again without {name} in the DSN."
        raise refused("pinned_setting", Rule.NOT_ALLOWED, happened, advice)


def refused(reason: str, rule: Rule, happened: str, advice: str) -> Rejected:
    text = f"pgguard[{rule.value}]: {happened} Nothing has run. {advice}"
    error = Error.new(SQLSTATES[rule], text.encode(), fatal=True)
    error.fields[CONSTRAINT] = rule.value.encode()
    return Rejected(reason, error)


def _settings(parameters: dict[bytes, bytes]) -> dict[str, str]:
    given = {
        name.decode(errors="replace").lower(): value.decode(errors="replace")
        for name, value in parameters.items()
    }
    return settings_in(given.get("options", "")) | given


def _name(value: bytes) -> str:
    return value[:NAME_BYTES].decode(errors="replace")


def _take_key(parameters: dict[bytes, bytes]) -> str:
    """Remove the DSN's key, which a pooler behind pgguard would reject, and return it."""
    names = [name for name in parameters if name.lower() == _KEY_NAME]
    if not names and b"options" not in parameters:
        return ""
    keys = {parameters.pop(name) for name in names}
    kept: list[bytes] = []
    words = _WORD.findall(parameters.get(b"options", b""))
    for word in words:
        match = _KEY_OPTION.fullmatch(_unescape(word))
        if match is None:
            kept.append(word)
            continue
        keys.add(match[2] or b"")
        if match[1] is None and kept[-1:] == [b"-c"]:
            kept.pop()
    if len(kept) < len(words):
        del parameters[b"options"]
        if kept:
            parameters[b"options"] = b" ".join(kept)
    if not keys:
        return ""
    key = keys.pop().decode(errors="replace")
    problem = "two different keys are given" if keys else key_problem(key)
    if problem or "\N{REPLACEMENT CHARACTER}" in key:
        happened = f"The key in the DSN cannot be used: {problem or 'not UTF-8'}."
        advice = "Connect again with options=-c pgguard.key=<one key>."
        raise refused("bad_key", Rule.KEY_REQUIRED, happened, advice)
    return key
