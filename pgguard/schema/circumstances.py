"""What a replay of a request needs besides its statements. It is stored, so only add to it."""

from typing import Final

import msgspec

# They change what a statement's text means or stores.
SETTINGS: Final = (
    "array_nulls",
    "backslash_quote",
    "bytea_output",
    "check_function_bodies",
    "datestyle",
    "default_table_access_method",
    "default_tablespace",
    "default_text_search_config",
    "default_toast_compression",
    "extra_float_digits",
    "intervalstyle",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "row_security",
    "session_replication_role",
    "standard_conforming_strings",
    "timezone",
    "timezone_abbreviations",
    "transform_null_equals",
    "xmlbinary",
    "xmloption",
)

# Before the rollback: their values, the isolation level, and whether the transaction has used a
# temporary table that an earlier one made.
READ: Final = b"""
    SELECT (
        SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name))
        FROM pg_catalog.unnest('{%b}'::pg_catalog.text[]) AS name
    ), pg_catalog.current_setting('transaction_isolation'), EXISTS (
        SELECT FROM pg_catalog.pg_class AS c JOIN pg_catalog.pg_locks AS l
            ON l.relation OPERATOR(pg_catalog.=) c.oid
            AND l.pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()
        WHERE pg_catalog.pg_my_temp_schema() OPERATOR(pg_catalog.<>) 0::pg_catalog.oid
            AND c.relnamespace OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema()
            AND pg_catalog.age(c.xmin) OPERATOR(pg_catalog.>) 0
    )""" % ",".join(SETTINGS).encode()


class Circumstances(msgspec.Struct, frozen=True, omit_defaults=True):
    settings: dict[str, str] = {}
    isolation: str = ""
    defers: bool = False  # it ran SET CONSTRAINTS
    key: str = ""
    identity: str = ""  # of the work under that key, in hex
    issuer: str = ""  # of the token that the agent logged in with
