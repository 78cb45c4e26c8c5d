"""The kinds of value that a policy file holds: durations, counts and patterns of names."""

import json
import re
from typing import Annotated, Any, Final, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, Strict, WithJsonSchema

from pgguard.policy.file.patterns import NAME_BYTES, Globs, is_exact, split
from pgguard.sql.functions import is_builtin

MAX_ITEMS: Final = 1000
MAX_COUNT: Final = 10**15
UNITS: Final = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
MAX_SECONDS: Final = 365 * UNITS["d"]
DURATION: Final = r"^([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(ms|s|m|h|d)$"
SIZE_UNITS: Final = {"GB": 1024**3, "MB": 1024**2, "kB": 1024, "B": 1}  # as Postgres has them
SIZE: Final = r"^([0-9]{1,9}) ?(B|kB|MB|GB)$"


class Bytes(int):
    """A size, which a file gives with its unit."""


def parse_duration(text: Any) -> float:
    found = re.fullmatch(DURATION, text) if isinstance(text, str) else None
    if not found:
        raise ValueError(
            f'{text!r} is not a duration; write a number and a unit in quotes, such as "30s" '
            "(the units are ms, s, m, h and d)"
        )
    seconds = round(float(found[1]) * UNITS[found[2]], 6)
    if not UNITS["ms"] <= seconds <= MAX_SECONDS:
        raise ValueError(f"{text!r} is not between 1ms and 365d; a limit is off when left out")
    return seconds


def parse_size(text: Any) -> int:
    found = re.fullmatch(SIZE, text) if isinstance(text, str) else None
    if not found or not int(found[1]):
        raise ValueError(
            f"{text!r} is not a size; write a whole number above 0 and a unit in quotes, such as "
            '"10MB" (the units are B, kB, MB and GB)'
        )
    return int(found[1]) * SIZE_UNITS[found[2]]


def format_size(size: int) -> str:
    return next(f"{size // each}{unit}" for unit, each in SIZE_UNITS.items() if size % each == 0)


def format_duration(seconds: float) -> str:
    for unit, size in UNITS.items():
        count = round(seconds / size, 9)
        if count.is_integer() and count:
            return f"{count:.0f}{unit}"
    return f"{round(seconds * 1000, 3)}ms"


def as_written(value: object) -> object:
    """A profile's value as a file gives it. Only durations are floats."""
    if isinstance(value, Bytes):
        return format_size(value)
    return format_duration(value) if isinstance(value, float) else value


def spell(value: object) -> str:
    return "off" if value is None else json.dumps(as_written(value), ensure_ascii=False)


def _name_pattern(text: str) -> str:
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} is empty, or has stray white space or control characters")
    if '"' in text:
        raise ValueError(f"{text!r} has SQL quotes; write the name as Postgres stores it")
    if "," in text:
        raise ValueError(f'{text!r} has a comma; give each name its own quotes: ["a", "b"]')
    if set(text) & set("[]{}%|"):
        raise ValueError(f"{text!r} has a wildcard that pgguard lacks; there are only * and ?")
    if len(text.encode()) > NAME_BYTES:
        raise ValueError(f"{text!r} is longer than any name in Postgres ({NAME_BYTES} bytes)")
    return text


def _dotted(text: str) -> str:
    parts = text.split(".")
    if len(parts) > 2 or not all(parts):
        raise ValueError(f"{text!r} is not of the form schema.name")
    for part in parts:
        _name_pattern(part)
    return text


def _function_pattern(text: str) -> str:
    if "(" in text:
        raise ValueError(f"{text!r} has an argument list; write {text.partition('(')[0]!r}")
    return _dotted(text)


def _denied_function(text: str) -> str:
    schema, name = split(_function_pattern(text).lower())
    if is_builtin(name) and not Globs([schema]).match("pg_catalog"):
        raise ValueError(
            f"{text!r} would miss a call with no schema, which is taken for the built-in of that "
            f"name; write {name!r}"
        )
    return text


def _table_pattern(text: str) -> str:
    if "." not in _dotted(text):
        raise ValueError(
            f"{text!r} has no schema; write 'public.{text}', or '*.{text}' for every schema"
        )
    return text


def _table_name(text: str) -> str:
    if not is_exact(text):
        raise ValueError(f"{text!r} is a pattern; a check lists each table by its exact name")
    if "." not in _dotted(text):
        raise ValueError(f"{text!r} has no schema; write it like 'public.{text}'")
    return text


def _schema_name(text: str) -> str:
    if text == "$user":
        raise ValueError("'$user' changes with SET ROLE; write the schema's own name")
    if text.startswith("pg_"):
        raise ValueError(f"leave out {text!r}: pg_catalog always comes first, and pg_temp last")
    if not is_exact(_name_pattern(text)):
        raise ValueError(f"{text!r} is a pattern; list each schema by its exact name")
    return text


def _column_pattern(text: str) -> str:
    if text.count(".") != 1:
        raise ValueError(f"{text!r} is not of the form table.column, as in '*.updated_at'")
    return _dotted(text)


def _masked_column(text: str) -> str:
    parts = text.split(".")
    if len(parts) != 3 or not all(parts):
        raise ValueError(
            f"{text!r} is not of the form schema.table.column, as in 'public.customers.email'"
        )
    for part in parts:
        _name_pattern(part)
    return text


def _column_name(text: str) -> str:
    if not is_exact(text) or set(text) & set("()."):
        raise ValueError(f"{text!r} is not the bare name of one column, such as 'balance'")
    return _name_pattern(text)


def _setting_pattern(text: str) -> str:
    if "." not in _name_pattern(text):
        raise ValueError(f"{text!r} is not a custom setting, which has a dot, as in 'app.tenant'")
    return text.lower()


Item = TypeVar("Item")
# TOML's arrays arrive as lists. Only the container is converted: its items stay strict.
Many = Annotated[tuple[Item, ...], Strict(False), Field(max_length=MAX_ITEMS)]
Some = Annotated[tuple[Item, ...], Strict(False), Field(min_length=1, max_length=MAX_ITEMS)]

Duration = Annotated[
    float, BeforeValidator(parse_duration), WithJsonSchema({"type": "string", "pattern": DURATION})
]
Size = Annotated[
    int,
    BeforeValidator(parse_size),
    AfterValidator(Bytes),
    WithJsonSchema({"type": "string", "pattern": SIZE}),
]
SchemaName = Annotated[str, AfterValidator(_schema_name)]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Label = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]*$")]
LoginPattern = Annotated[str, AfterValidator(_name_pattern)]
FunctionPattern = Annotated[str, AfterValidator(_function_pattern)]
DeniedFunction = Annotated[str, AfterValidator(_denied_function)]
TablePattern = Annotated[str, AfterValidator(_table_pattern)]
SettingPattern = Annotated[str, AfterValidator(_setting_pattern)]
ColumnPattern = Annotated[str, AfterValidator(_column_pattern)]
MaskedColumn = Annotated[str, AfterValidator(_masked_column)]
TableName = Annotated[str, AfterValidator(_table_name)]
ColumnName = Annotated[str, AfterValidator(_column_name)]
