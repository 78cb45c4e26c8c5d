"""The scope of work: what makes the same SQL do something else."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Final

EVERY_SETTING: Final = ("*.*",)
SCOPE_STATUS: Final = "pgguard.scope_settings"

_SCHEMA: Final = re.compile(r'"((?:[^"]|"")*)"|([^\s,]+)')
_OPTION: Final = re.compile(r"(?:^|(?<!\\)\s)(?:-c\s*|--)([^\s=]+)=((?:\\.|\S)*)")
_DEFAULT_PATH: Final = ["$user", "public"]

# Nothing for the default scope, in which work is compared just as it was before there were scopes.
Scope = dict[str, object]


def schemas_in(search_path: str) -> list[str]:
    found = _SCHEMA.findall(search_path)
    return [quoted.replace('""', '"') or bare.lower() for quoted, bare in found]


def scope_of(search_path: str, role: str, settings: dict[str, str]) -> Scope:
    """`role` is empty while it is the login's own, and so is a setting that is not set."""
    path = schemas_in(search_path)
    scope: Scope = {name: settings[name] for name in sorted(settings) if settings[name]}
    if role:
        scope["role"] = role
    if path != _DEFAULT_PATH:
        scope["search_path"] = path
    return scope


def settings_in(options: str) -> dict[str, str]:
    """The settings in a connection's `options`, as Postgres reads them."""
    found = _OPTION.findall(options)
    return {name.lower().replace("-", "_"): re.sub(r"\\(.)", r"\1", text) for name, text in found}


def in_scope(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    custom = [name for name in names if "." in name and not name.startswith("pgguard.")]
    return [name for name in custom if any(fnmatchcase(name, each) for each in patterns)]


def scope_query(placeholders: list[str]) -> str:
    """Gives `scope_of` its arguments: there is a placeholder for each custom setting's name."""
    settings = "".join([f", pg_catalog.current_setting({each}, true)" for each in placeholders])
    return (
        "SELECT pg_catalog.current_setting('search_path'), CASE WHEN current_user "
        f"OPERATOR(pg_catalog.<>) session_user THEN current_user END{settings}"
    )
