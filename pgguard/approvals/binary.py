"""Shows a parameter that a driver sent in binary as the value that Postgres took it for."""

import struct
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import Format

TYPE: Final = """
    SELECT format_type(oid, NULL), typtype = 'e' OR typname = 'citext', typbasetype,
        typcategory = 'A' AND typelem <> 0
    FROM pg_type WHERE oid::int8 = %s
"""
MAX_TYPES: Final = 200
MAX_DIMENSIONS: Final = 6
OID: Final = {each.name: each.oid for each in psycopg.adapters.types}


class Type(NamedTuple):
    name: str | None
    textual: bool = False
    base: int = 0
    array: bool = False


def _interval(data: bytes) -> str:
    microseconds, days, months = struct.unpack("!qii", data)
    seconds, fraction = divmod(abs(microseconds), 10**6)
    exact = f"{'-' * (microseconds < 0)}{seconds}.{fraction:06}".rstrip("0").rstrip(".")
    parts = [f"{months} months", f"{days} days", f"{exact} seconds"]
    return " ".join(part for part in parts if not part.startswith("0 ")) or "0 seconds"


def _numeric(data: bytes) -> str:
    if len(data) != 8 + 2 * struct.unpack_from("!H", data)[0]:
        raise ValueError(data)
    return f"{_load(OID['numeric'], data):f}"


# Where psycopg's Python value would lose something, or not read as SQL does.
EXACT: Final[dict[int, Callable[[bytes], str]]] = {
    **{OID[name]: bytes.decode for name in ("text", "varchar", "bpchar", "name", "json")},
    OID["jsonb"]: lambda data: data[1:].decode(),
    OID["interval"]: _interval,
    OID["bool"]: lambda data: "true" if struct.unpack("?", data)[0] else "false",
    OID["bytea"]: lambda data: f"\\x{data.hex()}",
    OID["numeric"]: _numeric,
}
# psycopg's loaders trust a server to send the right length. These bytes are an agent's.
FIXED: Final = {
    OID[name]: sizes
    for sizes, names in {
        (2,): "int2",
        (4,): "int4 oid float4 date",
        (8,): "int8 float8 time timestamp timestamptz",
        (12,): "timetz",
        (16,): "uuid",
        (8, 20): "inet cidr",
    }.items()
    for name in names.split()
}


def _load(oid: int, data: bytes) -> Any:
    return Transformer().get_loader(oid, Format.BINARY).load(data)


class Types:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._known = {0: Type(None)}

    def name(self, oid: int) -> str | None:
        return self._type(oid).name

    def text(self, oid: int, data: bytes) -> str:
        try:
            return self._decode(oid, data)
        except Exception:  # malformed bytes fail in many ways
            return f"(binary) {data.hex()}"

    def _type(self, oid: int) -> Type:
        if oid not in self._known and len(self._known) < MAX_TYPES:
            row = self._connection.execute(TYPE, [oid % 2**32]).fetchone()
            self._known[oid] = Type(*row) if row else Type(f"type {oid}")
        return self._known.get(oid, Type(f"type {oid}"))

    def _decode(self, oid: int, data: bytes) -> str:
        kind = self._type(oid)
        if kind.base:
            return self._decode(kind.base, data)
        if kind.textual:
            return data.decode()
        if kind.array:
            return self._array(data)
        if oid in EXACT:
            return EXACT[oid](data)
        if oid not in FIXED or len(data) not in FIXED[oid]:
            raise ValueError(oid)
        return str(_load(oid, data))

    def _array(self, data: bytes) -> str:
        dimensions, _, element = struct.unpack_from("!IiI", data)
        if dimensions > MAX_DIMENSIONS:
            raise ValueError(dimensions)
        shape = struct.unpack_from(f"!{2 * dimensions}i", data, 12)
        position = 12 + 8 * dimensions

        def read(lengths: tuple[int, ...]) -> str:
            nonlocal position
            if lengths:
                if lengths[0] < 1:
                    raise ValueError(lengths)
                return "{" + ",".join([read(lengths[1:]) for _ in range(lengths[0])]) + "}"
            (size,) = struct.unpack_from("!i", data, position)
            position += 4 + max(size, 0)
            return (
                "NULL"
                if size < 0
                else _quoted(self._decode(element, data[position - size : position]))
            )

        return read(shape[::2]) if dimensions else "{}"


def _quoted(element: str) -> str:
    if element.replace("-", "").replace(".", "").isalnum() and element.upper() != "NULL":
        return element
    return '"' + element.replace("\\", "\\\\").replace('"', '\\"') + '"'
