"""From the server's catalog and a profile's patterns to the tables that the rewriter takes."""

import json
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Final

from msgspec import Struct

from pgguard.masking.patterns import Patterns
from pgguard.masking.queries import decode, sql
from pgguard.sql.facts import Name
from pgguard.sql.masking.tables import (
    FIND,
    TOKEN_DIGITS,
    TOKEN_PREFIX,
    Column,
    Mask,
    Style,
    Table,
    as_regclass,
    literal,
    quote,
)

SCHEMA_PREFIX: Final = "pgguard_mask_"
RUN_GRANTS: Final = "An administrator must run what `pgguard policy grants` prints."
_TEXT_TYPES: Final = ("text", "varchar", "bpchar", "citext")
# Each survives a trip through the common drivers, whose clocks may count only milliseconds.
FIXED: Final = {
    **dict.fromkeys(_TEXT_TYPES, "[masked]"),
    "date": "2222-02-22",
    "timestamp": "2222-02-22 22:22:22",
    "timestamptz": "2222-02-22 22:22:22+00",
    "time": "22:22:22.222",
    "timetz": "22:22:22.222+00",
    "uuid": "00000000-0000-4000-8000-6d61736b6564",
    **dict.fromkeys(("json", "jsonb"), '{"pgguard": "masked"}'),
}
# As COPY writes them. A time of day could be real, and a timestamp's day depends on the time zone.
MASK_IN_DATA: Final = re.compile(
    rb'%s[0-9a-f]{%d}|\[masked]|(?<![\w-])2222-02-2[23]|%s|"pgguard"+: ?"+masked"'
    % (TOKEN_PREFIX.encode(), TOKEN_DIGITS, FIXED["uuid"].encode())
)
# A key that a migration widens keeps its function.
_WIDENED: Final = {"int2": "int8", "int4": "int8", "varchar": "text"}


class ColumnFacts(Struct):
    name: str
    type_schema: str
    type: str
    own_equality: bool
    is_domain: bool
    length: int
    exact: bool  # its collation calls only identical strings equal
    readable: bool
    spare: bool
    generated: bool
    sources: list[str]

    @property
    def sql_type(self) -> str:
        return f"{quote(self.type_schema)}.{quote(self.type)}"

    @property
    def key_type(self) -> str:
        return f"{quote(self.type_schema)}.{quote(_WIDENED.get(self.type, self.type))}"


class TableFacts(Struct):
    schema: str
    name: str
    kind: str
    is_temporary: bool
    columns: list[ColumnFacts]
    keys: list[list[str]]
    primary_key: list[str]
    has_children: bool
    rows_go_by_role: bool

    def masked(self, patterns: Patterns) -> list[ColumnFacts]:
        """With the generated columns that are made from them."""
        return [
            each
            for each in self.columns
            if not self.is_temporary
            and any(patterns.masks(self.schema, self.name, n) for n in (each.name, *each.sources))
        ]

    def key(self, patterns: Patterns) -> list[ColumnFacts]:
        """The columns by which a function can find a row again; none if there is no usable key."""
        if self.has_children or self.rows_go_by_role or self.kind not in "rp":
            return []
        masked = {each.name for each in self.masked(patterns)}
        names = next((key for key in self.keys if masked.isdisjoint(key)), [])
        return [each for each in self.columns if each.name in names]


class Description(Struct):
    role: str
    functions: frozenset[str]
    tables: list[TableFacts | None]


def schema_for(role: str) -> str:
    """The name of the schema that holds a role's functions, and of the role that owns it."""
    if re.fullmatch(r"[a-z0-9_]{1,50}", role):
        return SCHEMA_PREFIX + role
    return f"{SCHEMA_PREFIX}{_readable(role)}_{sha256(role.encode()).hexdigest()[:12]}"


def _readable(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", name.lower())[:20]


def describe_query(names: Sequence[Name], role: str | None = None) -> str:
    """With no role, for the session's own."""
    listed = ", ".join([as_regclass(each.schema, each.name) for each in names])
    array = f"ARRAY[{listed}]::pg_catalog.text[]"
    return sql("describe", names=array, role="SESSION_USER" if role is None else literal(role))


def stamp_query(names: Sequence[Name]) -> str:
    """One value for each name, which changes with its table, or with any column of it."""
    stamps = [
        "ARRAY(SELECT (attrelid, xmin) FROM pg_catalog.pg_attribute "
        f"WHERE attrelid = pg_catalog.to_regclass({as_regclass(each.schema, each.name)}))"
        for each in names
    ]
    return f"SELECT {', '.join(stamps)}"


def read_description(answer: bytes | str) -> Description:
    return decode(answer, Description)


def mask_of(
    table: TableFacts, column: ColumnFacts, key: list[ColumnFacts], may_search: bool
) -> Mask:
    is_known = column.type_schema == "pg_catalog" or column.type == "citext"
    fixed = FIXED.get(column.type, "") if is_known else ""
    is_text = bool(fixed) and column.type in _TEXT_TYPES
    style = (
        Style.TOKEN if is_text and key and column.exact else Style.FIXED if fixed else Style.NULL
    )
    is_short = is_text and 0 <= column.length < len(TOKEN_PREFIX) + TOKEN_DIGITS
    function = ""
    if key:
        # All that the function's text rests on, so that an outdated one is not found.
        made_of = [table.schema, table.name, column.name, style.value]
        made_of += [column.key_type * is_text, *[each.name + each.key_type for each in key]]
        digest = sha256(json.dumps(made_of).encode()).hexdigest()[:12]
        function = f"{_readable(table.name)}_{_readable(column.name)}_{digest}"
    searchable = may_search and style is Style.TOKEN
    return Mask(style, fixed, function, searchable, not (is_short or column.is_domain))


def tables_of(description: Description, patterns: Patterns) -> list[Table | None]:
    return [_table(each, description, patterns) if each else None for each in description.tables]


def _table(facts: TableFacts, description: Description, patterns: Patterns) -> Table:
    masked = facts.masked(patterns)
    name = facts.schema, facts.name
    # A role with no privilege on the table is told so by Postgres.
    if not masked or not any(each.readable or each.spare for each in facts.columns):
        return Table(*name, facts.kind, tuple([Column(each.name) for each in facts.columns]))
    key = facts.key(patterns)
    if not all(each.readable for each in key):
        key = []
    columns = []
    for each in facts.columns:
        label = ".".join([*name, each.name])
        mask, obstacle = None, ""
        if each in masked:
            mask = mask_of(facts, each, key, patterns.may_search(*name, each.name))
            needed = (mask.function + FIND * mask.searchable) or "require_no_mask"
            if each.readable or needed not in description.functions:
                obstacle = (
                    f"Masking is not set up for the column {label} as it is now. {RUN_GRANTS}"
                )
        elif not each.readable:
            grant = f"GRANT SELECT ({quote(each.name)}) ON {'.'.join(map(quote, name))}"
            obstacle = (
                f"The column {label} is unreadable until it is granted, as is any that is added "
                "to a table with masked columns. An administrator can run: "
                f"{grant} TO {quote(description.role)};"
            )
        spare = each.spare and each.readable and mask is None
        columns.append(Column(each.name, each.sql_type, mask, obstacle, each.generated, spare))
    names = tuple([each.name for each in key])
    return Table(*name, facts.kind, tuple(columns), names, schema_for(description.role))
