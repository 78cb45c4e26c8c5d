"""What the rewriter must know of a table, and how SQL spells its names."""

from dataclasses import dataclass
from enum import Enum
from typing import Final

TOKEN_PREFIX: Final = "masked:"
TOKEN_DIGITS: Final = 20
# Added to the name of a column's function: its VOLATILE twin, and the search for real values.
LATEST: Final = "_now"
FIND: Final = "_find"


class Style(Enum):
    TOKEN = "token"
    FIXED = "fixed"
    NULL = "null"


@dataclass(frozen=True)
class Mask:
    style: Style
    fixed: str = ""  # its type's fixed value, as text
    # From a row's key to its token, or to '' for another style; NULL for NULL. Empty with no key.
    function: str = ""
    searchable: bool = False
    fits: bool = True  # the column's length and domain admit the mask


@dataclass(frozen=True)
class Column:
    name: str
    type: str = ""  # as SQL, with no domain and no length
    mask: Mask | None = None
    obstacle: str = ""  # why it cannot be read at all, in whole sentences
    generated: bool = False
    spare: bool = False  # the role can assign it to itself, and no trigger would notice


@dataclass(frozen=True)
class Table:
    schema: str
    name: str
    kind: str  # pg_class.relkind
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ()
    functions: str = ""  # the schema of masking's functions; empty if no column is masked

    @property
    def is_masked(self) -> bool:
        return bool(self.functions)

    @property
    def sql(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class MaskedError(Exception):
    """The statement cannot be answered without a real value. `offset` is in bytes, or -1."""

    def __init__(self, happened: str, table: Table | None = None, offset: int = -1) -> None:
        super().__init__(happened)
        self.happened = happened
        self.table = table
        self.offset = offset


def quote(name: str) -> str:
    """In ASCII, which every client encoding holds."""
    doubled = name.replace('"', '""')
    if name.isascii():
        return f'"{doubled}"'
    escaped = [c if c.isascii() and c != "\\" else f"\\+{ord(c):06X}" for c in doubled]
    return f'U&"{"".join(escaped)}"'


def literal(text: str) -> str:
    """In ASCII, and the same under either value of standard_conforming_strings."""
    doubled = text.replace("'", "''")
    if text.isascii() and "\\" not in text:
        return f"'{doubled}'"
    escaped = [c if c.isascii() and c != "\\" else f"\\U{ord(c):08X}" for c in doubled]
    return f"E'{''.join(escaped)}'"


def as_regclass(schema: str, name: str) -> str:
    """The constant that names a table. An empty schema leaves it to the search_path."""
    parts = [part.replace('"', '""') for part in (schema, name) if part]
    return literal(".".join([f'"{part}"' for part in parts]))
