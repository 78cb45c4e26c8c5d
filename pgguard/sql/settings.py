"""What a change to a run-time setting means, whether SET, RESET or set_config makes it."""

from typing import Final

from pgguard.sql.facts import SetConfig
from pgguard.sql.parser import Node, constant, options, words

ALL: Final = "*"
UNKNOWN: Final = "?"
SET_CONFIG: Final = "set_config"
SEARCH_PATH: Final = "search_path"

_READ_ONLY: Final = frozenset(("transaction_read_only", "default_transaction_read_only"))
_DIALECT: Final = frozenset(("client_encoding", "standard_conforming_strings"))
_ON: Final = frozenset(("on", "true", "yes", "1", "t", "y"))
_OFF: Final = ("off", "false", "no", "0")


def could_mean_off(value: str | None) -> bool:
    """Postgres takes any prefix of these words for false, and None resets."""
    return value is None or any(word.startswith(value.strip().lower()) for word in _OFF)


def lifts_read_only(name: str, value: str | None) -> bool:
    """`value` is None for a reset, and for a value that is not known."""
    return name in _READ_ONLY and (value is None or value.lower() not in _ON)


def is_dialect(name: str) -> bool:
    return name in _DIALECT or name in (ALL, UNKNOWN)


def affected_by(name: str) -> tuple[str, ...]:
    return (name, "role") if name == "session_authorization" else (name,)


def set_by(calls: list[SetConfig]) -> tuple[str, ...]:
    names: list[str] = []
    for call in calls:
        names += affected_by(call.name.lower()) if isinstance(call.name, str) else (UNKNOWN,)
    return tuple(dict.fromkeys(names))


def may_set_search_path(call: SetConfig) -> bool:
    return not isinstance(call.name, str) or call.name.lower() == SEARCH_PATH


def search_path_set_by(call: SetConfig) -> str:
    return call.value if isinstance(call.name, str) and isinstance(call.value, str) else UNKNOWN


def as_search_path(arguments: list[Node]) -> str:
    """To SET, each argument is one schema, whatever commas it holds."""
    schemas = [constant(each) or "" for each in arguments]
    return ", ".join(['"' + schema.replace('"', '""') + '"' for schema in schemas])


def may_lift_read_only(call: SetConfig) -> bool:
    value = call.value if isinstance(call.value, str) else None
    if isinstance(call.name, str):
        return lifts_read_only(call.name.lower(), value)
    return could_mean_off(value)


def set_config_call(arguments: list[Node]) -> SetConfig:
    return SetConfig(_operand(arguments, 0), _operand(arguments, 1))


def pg_settings_update(update: Node) -> SetConfig:
    """The view's rule calls set_config. Only WHERE name = '...' tells for which setting."""
    test = update.get("whereClause", {}).get("A_Expr", {})
    if test.get("kind") == "AEXPR_OP" and words(test["name"]) == ["="]:
        column = test.get("lexpr", {}).get("ColumnRef", {})
        if words(column.get("fields", [])) == ["name"]:
            return SetConfig(_operand([test["rexpr"]], 0), None)
    return SetConfig(None, None)


def _operand(arguments: list[Node], index: int) -> str | int | None:
    value = _uncast(arguments, index)
    return int(value["ParamRef"].get("number", 0)) if "ParamRef" in value else constant(value)


def asks_read_write(modes: list[Node]) -> bool:
    return any(options([mode]).get("transaction_read_only") == "0" for mode in modes)


def modes_as_sql(modes: list[Node]) -> str:
    """Transaction modes, spelled from a fixed vocabulary."""
    clauses: list[str] = []
    for name, value in options(modes).items():
        if name == "transaction_isolation":
            clauses.append(f"ISOLATION LEVEL {value.upper()}")
        elif name == "transaction_read_only":
            clauses.append("READ ONLY" if value == "1" else "READ WRITE")
        else:
            clauses.append("DEFERRABLE" if value == "1" else "NOT DEFERRABLE")
    return ", ".join(clauses)


def argument(arguments: list[Node], index: int) -> str | None:
    """An argument that is a constant, perhaps cast to a type that leaves it as it is."""
    return constant(_uncast(arguments, index))


def _uncast(arguments: list[Node], index: int) -> Node:
    if index >= len(arguments):
        return {}
    value = arguments[index]
    cast = value.get("TypeCast")
    if cast is not None and "typmods" not in cast["typeName"]:
        type_name = constant({"TypeName": cast["typeName"]}) or ""
        if type_name.removeprefix("pg_catalog.") in ("text", "varchar", "bool"):
            value = cast["arg"]
    return value
