"""What a change to a run-time setting means, whether SET, RESET or set_config makes it."""

from typing import Final

from pgguard.sql.parser import Node, constant, options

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
    return name in _DIALECT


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
    if index >= len(arguments):
        return None
    value = arguments[index]
    cast = value.get("TypeCast")
    if cast is not None and "typmods" not in cast["typeName"]:
        type_name = constant({"TypeName": cast["typeName"]}) or ""
        if type_name.removeprefix("pg_catalog.") in ("text", "varchar", "bool"):
            value = cast["arg"]
    return constant(value)
