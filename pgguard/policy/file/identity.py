"""The values in a policy that say who is asking: issuers' URLs, claims and pinned settings."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated, Any, Final
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

MAX_ENTRIES: Final = 32
MAX_VALUE_LENGTH: Final = 1000
PLACEHOLDER: Final = re.compile(r"\{([^{}]+)\}")
_SETTING: Final = re.compile(r"[a-z_][a-z0-9_$]{0,62}(\.[a-z_][a-z0-9_$]{0,62})+")


class FrozenTable(dict[str, Any]):
    """Hashable, as the rest of a profile is."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def secure_url(url: str) -> str:
    """Whoever can change what comes from it can log in as anyone."""
    parts = urlsplit(url)
    if not parts.hostname or not re.fullmatch(r"[!-~]+", url) or parts.port == 0:
        raise ValueError("is not a URL such as https://login.example.com")
    if "@" in parts.netloc:
        raise ValueError("may not hold a login")
    if parts.scheme != "https" and not (parts.scheme == "http" and _is_loopback(parts.hostname)):
        raise ValueError("must begin with https://, unless its host is loopback")
    return url


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def issuer_url(url: str) -> str:
    if re.search(r"[?#]|/\.well-known/", secure_url(url)):
        raise ValueError("must be the issuer itself, as in a token's iss, with nothing after it")
    return url


def _setting_name(text: str) -> str:
    name = text.lower()
    if not _SETTING.fullmatch(name):
        raise ValueError(f"{text!r} is not the name of a custom setting, such as 'app.tenant'")
    if name.startswith("pgguard."):
        raise ValueError(f"{text!r} is one of pgguard's own settings")
    return name


def _flattened(table: Any, prefix: str = "") -> Any:
    """TOML reads app.tenant, without quotes, as a table within a table."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for name, value in table.items():
        inner = isinstance(value, dict) and value
        entries = _flattened(value, f"{prefix}{name}.") if inner else {f"{prefix}{name}": value}
        if twice := flat.keys() & entries.keys():
            raise ValueError(f"{min(twice)!r} appears twice")
        flat |= entries
    return flat


def _claims(table: Any) -> Any:
    flat = _flattened(table)
    for name, value in flat.items() if isinstance(flat, dict) else ():
        if not isinstance(value, str | int) or value == "":
            raise ValueError(f"{name!r} needs one value: text, a whole number, true or false")
    return flat


def _settings(table: dict[str, str]) -> FrozenTable:
    for name, value in table.items():
        if not value or len(value) > MAX_VALUE_LENGTH or not value.isprintable():
            raise ValueError(f"{name!r} needs 1 to {MAX_VALUE_LENGTH} printable characters")
        if set(PLACEHOLDER.sub("", value)) & set("{}"):
            raise ValueError(f'{name!r} has a stray brace; write a claim as "{{tenant}}"')
    named = FrozenTable({_setting_name(name): value for name, value in table.items()})
    if len(named) < len(table):
        raise ValueError("two names differ only in case, which Postgres ignores")
    return named


IssuerUrl = Annotated[str, AfterValidator(issuer_url)]
SettingName = Annotated[str, AfterValidator(_setting_name)]
Claims = Annotated[
    dict[str, str | int | bool],
    Field(max_length=MAX_ENTRIES),
    BeforeValidator(_claims),
    AfterValidator(FrozenTable),
]
PinnedSettings = Annotated[
    dict[str, str],
    Field(max_length=MAX_ENTRIES),
    BeforeValidator(_flattened),
    AfterValidator(_settings),
]
