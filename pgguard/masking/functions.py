"""The functions that rewritten statements call. None returns a stored value of a masked column.

They are owned by a NOLOGIN member of the agent's role, so the agent's row policies hold in them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from pgguard.masking.catalog import ColumnFacts, TableFacts, mask_of
from pgguard.masking.patterns import Patterns
from pgguard.masking.queries import sql
from pgguard.sql.masking.tables import (
    FIND,
    LATEST,
    TOKEN_DIGITS,
    TOKEN_PREFIX,
    Style,
    as_regclass,
    literal,
    quote,
)

_SAFE_PATH: Final = "pg_catalog, pg_temp"
_TEXT: Final = '"pg_catalog"."text"'


@dataclass(frozen=True)
class Function:
    name: str
    head: str  # from the list of arguments to AS
    body: str

    def create(self, schema: str) -> str:
        tag = "$body$"
        while tag in self.body:
            tag = f"{tag[:-1]}_$"
        return f"CREATE FUNCTION {schema}.{quote(self.name)}{self.head}\nAS {tag}{self.body}{tag};"


def create_secret(schema: str) -> str:
    """Not a table, which a publication would send to subscribers that lack it."""
    half = "pg_catalog.uuid_send(pg_catalog.gen_random_uuid())"
    return f"CREATE MATERIALIZED VIEW {schema}.secret AS SELECT {half} || {half} AS secret;"


def checks() -> list[Function]:
    rest = f"LANGUAGE plpgsql STABLE SET search_path = {_SAFE_PATH}"
    token = literal(f"{TOKEN_PREFIX}[0-9a-f]{{{TOKEN_DIGITS}}}")
    return [
        Function(
            "require_own_mask",
            f"(given anyelement, own anyelement, label text) RETURNS boolean {rest}",
            sql("require_own_mask"),
        ),
        Function(
            "require_no_mask",
            f"(given anyelement, fixed anyelement, label text) RETURNS anyelement {rest}",
            sql("require_no_mask", token=token),
        ),
    ]


def for_table(
    table: TableFacts, patterns: Patterns, schema: str, trusts_schema: bool
) -> Iterator[Function]:
    """With `trusts_schema`, the functions of its row policies find their tables by bare names."""
    key = table.key(patterns)
    if not key:
        return
    name = f"{quote(table.schema)}.{quote(table.name)}"
    path = f"pg_catalog, {quote(table.schema)}, pg_temp" if trusts_schema else _SAFE_PATH
    rest = f"STRICT SECURITY DEFINER LANGUAGE plpgsql SET search_path = {path}"
    types = [each.key_type for each in key]
    same_table = sql("require_table", table=as_regclass(table.schema, table.name)).rstrip()
    row = " AND ".join([f"t.{quote(c.name)} {_equals(c)} ${n}" for n, c in enumerate(key, 2)])
    for column in table.masked(patterns):
        mask = mask_of(
            table, column, key, patterns.may_search(table.schema, table.name, column.name)
        )
        value = f"t.{quote(column.name)}"
        shown = _token(value, column) if mask.style is Style.TOKEN else _presence(value)
        source = f"{name} t, {schema}.secret k" if mask.style is Style.TOKEN else f"{name} t"
        for suffix, volatility in (("", "STABLE"), (LATEST, "VOLATILE")):
            yield Function(
                mask.function + suffix,
                f"(regclass, {', '.join(types)}) RETURNS text {volatility} {rest}",
                sql(
                    "mask_of_row",
                    require_table=same_table,
                    mask=shown,
                    source=source,
                    row=row,
                    must_exist=str(not suffix).lower(),
                    table=literal(f"{table.schema}.{table.name}"),
                ),
            )
        # citext and char(n) compare as text when the value is given as text.
        for sought in dict.fromkeys([_TEXT, column.key_type]) if mask.searchable else ():
            equals = "=" if sought == _TEXT else _equals(column)
            returned = ", ".join([f"key{n} {each}" for n, each in enumerate(types)])
            yield Function(
                mask.function + FIND,
                f"(regclass, {sought}[]) RETURNS TABLE ({returned}) STABLE ROWS 1 {rest}",
                sql(
                    "find_rows",
                    require_table=same_table,
                    key=", ".join([f"t.{quote(c.name)}::{c.key_type}" for c in key]),
                    table=name,
                    test=f"{value} {equals} ANY ($2::{sought}[])",
                ),
            )


def _equals(column: ColumnFacts) -> str:
    is_elsewhere = column.own_equality and column.type_schema != "pg_catalog"
    return f"OPERATOR({quote(column.type_schema)}.=)" if is_elsewhere else "="


def _token(value: str, column: ColumnFacts) -> str:
    text = (
        f'lower({value}::text COLLATE "default")' if column.type == "citext" else f"{value}::text"
    )
    # The secret has one length, and a token is too little of its digest to be extended.
    digest = f"sha256(k.secret || convert_to({text}, 'UTF8'))"
    return f"{literal(TOKEN_PREFIX)} || left(encode({digest}, 'hex'), {TOKEN_DIGITS})"


def _presence(value: str) -> str:
    return f"CASE num_nonnulls({value}) WHEN 1 THEN '' END"
