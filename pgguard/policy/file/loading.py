"""Reads a policy file, and says exactly where and why when it is wrong."""

import hashlib
import re
import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Final

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pgguard.policy.file.model import Check, Issuer, Policy, PolicyFile, Profile, Table

MAX_BYTES: Final = 1024 * 1024
MAX_REPORTED: Final = 20
DEFAULT: Final = {"version": 1, "profile": [{"name": "default"}], "hash": "default"}

Location = tuple[int | str, ...]

# By depth: the file, a profile, a check. An issuer stands beside the profiles.
TABLES: Final[tuple[tuple[type[Table], str], ...]] = (
    (PolicyFile, "at the top of the file"),
    (Profile, "under [[profile]], above its first [[profile.check]]"),
    (Check, "under [[profile.check]]"),
    (Issuer, "under [[issuer]]"),
)
EXPECTED: Final = {
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number, without quotes",
    "string_type": "text in quotes",
    "string_pattern_mismatch": "text on one line",
    "tuple_type": 'a list, such as ["a", "b"]',
    "dict_type": 'a table, such as { name = "value" }',
    "model_type": "a table",
}


class PolicyError(Exception):
    """One line for each mistake, each beginning with the file's name."""


def load(path: Path | None) -> Policy:
    if path is None:
        return Policy.model_validate(DEFAULT)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"{path}: cannot be read: {error.strerror}") from error
    return parse(content, str(path))


def parse(content: bytes, source: str) -> Policy:
    if len(content) > MAX_BYTES:
        raise PolicyError(f"{source}: is larger than the limit of {MAX_BYTES} bytes")
    try:
        text = content.decode("utf-8-sig")
        checked = PolicyFile.model_validate(tomllib.loads(text))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{source}:{line}: is not UTF-8; save the file as UTF-8") from error
    except ValidationError as error:
        raise PolicyError(_report(error.errors(), text, source)) from error
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{source}: is not valid TOML: {error}{_unseen(content)}") from error
    digest = hashlib.sha256(content).hexdigest()
    return Policy(
        version=checked.version, profile=checked.profiles, issuer=checked.issuers, hash=digest
    )


def _unseen(content: bytes) -> str:
    """Text that was pasted from a web page can look right and not be."""
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f"; line {line} has a no-break space, which is not white space" if found else ""


def _report(errors: list[ErrorDetails], text: str, source: str) -> str:
    # Pydantic also calls a list too short when its only item is wrong.
    parents = {error["loc"][:size] for error in errors for size in range(len(error["loc"]))}
    causes = [e for e in errors if e["type"] != "too_short" or e["loc"] not in parents]
    places = _places(text)
    lines = []
    for error in causes[:MAX_REPORTED]:
        location = error["loc"]
        known = (location[:size] for size in range(len(location), 0, -1))
        line = next((f":{places[place]}" for place in known if place in places), "")
        key = f" {_spell(location)}:" if location else ""
        lines.append(f"{source}{line}:{key} {_reason(error)}")
    if len(causes) > MAX_REPORTED:
        lines.append(f"{source}: and {len(causes) - MAX_REPORTED} more mistakes")
    return "\n".join(lines)


def _spell(location: Location) -> str:
    """Such as profile[2].allow[1], counting from 1 as a reader of the file does."""
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).removeprefix(".")


def _places(text: str) -> dict[Location, int]:
    """The line of each header and key that is written the usual way; tomllib keeps none."""
    places: dict[Location, int] = {}
    table: Location = ()
    profile = check = issuer = -1
    for number, line in enumerate(text.split("\n"), 1):
        bare = re.sub(r"""[\s"']""", "", line)
        if bare.startswith("[[profile]]"):
            profile, check = profile + 1, -1
            table = ("profile", profile)
            places[table] = number
        elif bare.startswith("[[profile.check]]"):
            check += 1
            table = ("profile", profile, "check", check)
            places[table] = number
        elif bare.startswith("[[issuer]]"):
            issuer += 1
            table = ("issuer", issuer)
            places[table] = number
        elif header := re.match(r"\[+(profile\.)?([\w-]+)\]", bare):
            table = ("profile", profile, header[2]) if header[1] else (header[2],)
            places.setdefault(table, number)
        elif key := re.match(r"([\w-]+)=", bare):
            places.setdefault((*table, key[1]), number)
    return places


def _reason(error: ErrorDetails) -> str:
    kind, location, given = error["type"], error["loc"], error["input"]
    context: dict[str, Any] = error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "extra_forbidden":
        return _unknown_key(
            str(location[-1]), -1 if location[0] == "issuer" else len(location) // 2
        )
    if location == ("version",):
        return "this pgguard reads only files that begin with version = 1"
    if kind == "tuple_type" and location[-1] in ("profile", "check", "issuer"):
        header = ".".join(part for part in location if isinstance(part, str))
        return f"write each one under [[{header}]], with two brackets"
    if kind == "missing":
        return "is required"
    if kind == "too_short":
        return "is empty, so it would match nothing"
    if kind == "literal_error":
        hint = _nearest(str(given), re.findall(r"'(\w+)'", context["expected"]))
        return f"{given!r:.80} is not one of {context['expected']}{hint}"
    if kind == "greater_than_equal":
        return f"must be at least {context['ge']}; a limit is off when left out"
    if kind in EXPECTED:
        return f"must be {EXPECTED[kind]}, not {given!r:.80}"
    return error["msg"]


def _keys(model: type[Table]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _unknown_key(key: str, depth: int) -> str:
    for model, place in (*TABLES[1:], TABLES[0]):
        if key in _keys(model):
            return f"is in the wrong place; it belongs {place}"
    valid = _keys(TABLES[depth][0])
    return "unknown key" + (_nearest(key, valid) or f"; the keys here are {', '.join(valid)}")


def _nearest(word: str, valid: Iterable[str]) -> str:
    close = get_close_matches(word.lower()[:100], list(valid), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
