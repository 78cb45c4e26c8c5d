"""A statement's facts as JSON, with nothing that the client gave as a value."""

from dataclasses import fields
from typing import Any, Final

from pgguard.sql.facts import Control, Kind, Name, Setting, Statement, Temporary
from pgguard.sql.settings import UNKNOWN

_FLAGS: Final = tuple(field.name for field in fields(Statement) if field.default is False)
_WORDS: Final = ("hides_sql", "escapes_read_only", "destroys")
_NAMES: Final = ("tables", "targets", "functions")
# A setting's name can come as a literal, so only those that a policy judges are told.
_JUDGED_SETTINGS: Final = frozenset(("*", "?", "role", "search_path", "lock_timeout"))
_SOME_KEY: Final = "key"


def outline(statement: Statement) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": statement.kind.value, "command": statement.command}
    flags = [flag for flag in _FLAGS if getattr(statement, flag)]
    flags += ["keyed"] * bool(statement.key) + ["badly_keyed"] * bool(statement.key_problem)
    flags += ["sets_search_path"] * bool(statement.search_paths)
    present: dict[str, Any] = {
        "flags": flags,
        **{word: getattr(statement, word) for word in _WORDS},
        **{part: [_pair(name) for name in getattr(statement, part)] for part in _NAMES},
        "routine": statement.routine and _pair(statement.routine),
        "namesakes": statement.namesakes,
        "settings": [name for name in statement.settings if name in _JUDGED_SETTINGS],
        "control": statement.control is not Control.NONE and statement.control.value,
        "setting": statement.setting is not Setting.NONE and statement.setting.value,
        "body": statement.body and outline(statement.body),
        "temporary": statement.temporary and _outline_temporary(statement.temporary),
    }
    return facts | {key: value for key, value in present.items() if value}


def from_outline(facts: dict[str, Any]) -> Statement:
    """Raises LookupError, TypeError or ValueError for what `outline` cannot have given."""
    flags = facts.get("flags", ())
    told: dict[str, Any] = {
        **{flag: True for flag in flags if flag in _FLAGS},
        **{word: str(facts.get(word, "")) for word in _WORDS},
        **{part: tuple(_name(pair) for pair in facts.get(part, ())) for part in _NAMES},
    }
    return Statement(
        Kind(facts["kind"]),
        str(facts["command"]),
        control=Control(facts.get("control", "none")),
        setting=Setting(facts.get("setting", "none")),
        settings=tuple(map(str, facts.get("settings", ()))),
        namesakes=tuple(map(str, facts.get("namesakes", ()))),
        routine=_name(facts["routine"]) if "routine" in facts else None,
        body=from_outline(facts["body"]) if "body" in facts else None,
        temporary=_temporary(facts["temporary"]) if "temporary" in facts else None,
        # The value is a literal, and so is not known.
        search_paths=(UNKNOWN,) * ("sets_search_path" in flags),
        key=_SOME_KEY * ("keyed" in flags),
        key_problem="it was malformed" * ("badly_keyed" in flags),
        **told,
    )


def _outline_temporary(temporary: Temporary) -> dict[str, Any]:
    """Without a function's body, which is a literal."""
    return {
        "relation": temporary.relation,
        "tables": [_pair(name) for name in temporary.tables],
        "targets": [_pair(name) for name in temporary.targets],
    }


def _temporary(facts: dict[str, Any]) -> Temporary:
    tables, targets = (tuple(_name(pair) for pair in facts[part]) for part in ("tables", "targets"))
    return Temporary(str(facts["relation"]), tables, targets)


def _pair(name: Name) -> list[str]:
    return [name.schema, name.name]


def _name(pair: list[str]) -> Name:
    schema, name = pair
    return Name(str(schema), str(name))
