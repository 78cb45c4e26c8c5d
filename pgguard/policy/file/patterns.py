"""Glob patterns over names: `*` is any run of characters and `?` is any one."""

import re
from collections.abc import Iterable
from fnmatch import translate
from functools import lru_cache
from typing import Final

# Postgres silently cuts every name to this length, the user and database of a login too.
NAME_BYTES: Final = 63
# Stands between schema and name. A name may hold a dot, but never this.
BOUNDARY: Final = "\0"


class Globs:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._expression = re.compile("|".join(map(translate, patterns)) or "(?!)")

    def match(self, name: str) -> bool:
        return self._expression.match(name) is not None


def split(pattern: str) -> tuple[str, str]:
    """The schema and name parts. A pattern with no schema stands for every schema."""
    schema, _, name = pattern.rpartition(".")
    return schema or "*", name


def joined(pattern: str) -> str:
    return BOUNDARY.join(split(pattern))


class QualifiedGlobs:
    """Patterns of the form schema.name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.parts = [split(pattern) for pattern in patterns]
        self._whole = Globs([schema + BOUNDARY + name for schema, name in self.parts])
        self._somewhere = Globs([name for _, name in self.parts])
        self._everywhere = Globs([name for schema, name in self.parts if not schema.strip("*")])

    def surely(self, schema: str, name: str) -> bool:
        """Whether the name matches, whichever schema an empty `schema` turns out to be."""
        return (
            self._whole.match(schema + BOUNDARY + name) if schema else self._everywhere.match(name)
        )

    def possibly(self, schema: str, name: str) -> bool:
        """Whether the name matches under some search_path."""
        return (
            self._whole.match(schema + BOUNDARY + name) if schema else self._somewhere.match(name)
        )


class ColumnGlobs:
    """Patterns of the form table.column."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.match = Globs(patterns).match
        self._hints = [
            (Globs([table]), max(re.split(r"[*?]", column), key=len).lower().encode())
            for table, column in map(split, patterns)
        ]

    def could_match(self, table: str, sql: bytes) -> bool:
        """False if the text surely names no such column of this table."""
        return any(tables.match(table) and word in sql.lower() for tables, word in self._hints)


column_globs: Final = lru_cache(maxsize=64)(ColumnGlobs)


def denying(patterns: Iterable[str]) -> QualifiedGlobs:
    """To be asked in lower case: a stray capital in the file must not open a hole."""
    return QualifiedGlobs([pattern.lower() for pattern in patterns])


def spelled_names(patterns: Iterable[str]) -> list[str]:
    """The name parts, less those that stand for a whole schema."""
    names = [split(pattern)[1].lower() for pattern in patterns]
    return [name for name in names if name.strip("*")]


def as_like(pattern: str) -> str:
    """The same pattern for SQL's LIKE."""
    return re.sub(r"[\\%_]", r"\\\g<0>", pattern).replace("*", "%").replace("?", "_")


def is_exact(pattern: str) -> bool:
    return "*" not in pattern and "?" not in pattern
