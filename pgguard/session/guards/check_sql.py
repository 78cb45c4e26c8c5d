"""The statements that evaluate a check, between `PIN_SETTINGS` and `RESTORE_SETTINGS`.

A first value is wanted only if the transaction turns out to change the check's tables. So a cursor
keeps the snapshot from before the first write, over query_to_xml(), which reads its query under
that snapshot but plans it, locks for it and runs it only when it is fetched.
"""

import re
from functools import lru_cache
from typing import Final

from pgguard.session.guards.stopping import stop_if
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect

MAX_ROWS: Final = 1000

# A check must not depend on the client's search_path, nor lose digits to its float output. The
# planner overrates the catalog queries enough to compile them, which takes far longer than they do.
_PINNED: Final = {
    # With the extensions' schemas, or citext would be compared as text.
    "search_path": """pg_catalog.concat('pg_catalog, public, ', (
        SELECT pg_catalog.string_agg(
            pg_catalog.concat(extnamespace::pg_catalog.regnamespace, ', '), '')
        FROM pg_catalog.pg_extension), 'pg_temp')""",
    "extra_float_digits": "'3'",
    "jit": "'off'",
}
_SET: Final = "pg_catalog.set_config('{}', {}, true)"
_GET: Final = "pg_catalog.current_setting('{}')"


def _pin(name: str, value: str) -> str:
    put_aside = _SET.format(f"pgguard.{name}", _GET.format(name))
    return _SET.format(name, f"CASE WHEN {put_aside} IS NOT NULL THEN {value} END")


PIN_SETTINGS: Final = f"SELECT {', '.join([_pin(*each) for each in _PINNED.items()])}".encode()
RESTORE_SETTINGS: Final = "SELECT {}".format(
    ", ".join([_SET.format(name, _GET.format(f"pgguard.{name}")) for name in _PINNED])
).encode()
# Of the settings that $1 names, as a JSON object.
READ_SCOPE: Final = b"""
    SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name, true))
    FROM pg_catalog.json_array_elements_text($1::pg_catalog.json) name"""
SAVE_SCOPE: Final = b"SELECT set_config('pgguard.scope', (%b)::text, true)" % READ_SCOPE
_SET_SCOPE: Final = b"""
    SELECT set_config(name, coalesce(%b::json ->> name, ''), true)
    FROM json_array_elements_text($1::json) name"""
ENTER_SCOPE: Final = _SET_SCOPE % b"$2"
RESTORE_SCOPE: Final = _SET_SCOPE % b"current_setting('pgguard.scope')"
TAKE_TURN: Final = b"SELECT pg_advisory_xact_lock(hashtextextended('pgguard check ' || $1, 0))"

_AS_XML: Final = "pg_catalog.query_to_xml({}, true, false, '')"
_XML_VALUE: Final = re.compile(rb"<v>([0-9a-f]*)</v>")
_FIELD: Final = re.compile(r'[(,](?:"((?:[^"\\]|\\.|"")*)"|([^,)]*))', re.DOTALL)
_ESCAPE: Final = re.compile(r'[\\"](.)', re.DOTALL)

Values = list[list[str | None]]


def _literal(text: str) -> str:
    """Whatever standard_conforming_strings is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _array(texts: list[str]) -> str:
    return f"ARRAY[{', '.join([_literal(text) for text in texts])}]::name[]"


def _rows_of(query: str) -> str:
    """Each row as a record's text, in hexadecimal, which XML leaves alone."""
    value = "encode(textsend(pgguard_check::text), 'hex')"
    return f"SELECT {value} AS v FROM ({query}\n) pgguard_check LIMIT {MAX_ROWS + 1}"


def _reach(query: str, tables: tuple[str, ...], with_children: bool) -> str:
    """What the query reads and calls, from the catalog alone.

    Views record what they use. A function's source does not, so every word in it may be a name.
    """
    statement = analyze(query.encode(), Dialect()).statements[0]
    names = sorted({*tables, *[str(table) for table in statement.tables]})
    bare_names = _array([name.partition(".")[2] for name in names])
    functions = sorted({function.name for function in statement.functions})
    children = "UNION ALL SELECT inhrelid FROM pg_inherits WHERE inhparent = reached.oid"
    # An oid could belong to both a relation and a function, which would only widen the reach.
    return f"""
    WITH RECURSIVE reached(oid) AS (
        SELECT oid FROM pg_class WHERE relname = ANY ({bare_names})
            AND (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) || '.' || relname
                = ANY (ARRAY[{", ".join([_literal(name) for name in names])}])
        UNION
        SELECT oid FROM pg_proc WHERE proname = ANY ({_array(functions)}) AND oid >= 16384
        UNION
        SELECT unnest(ARRAY(
            SELECT refobjid FROM pg_depend
            WHERE classid = 'pg_rewrite'::regclass AND refobjid >= 16384 AND objid = (
                SELECT oid FROM pg_rewrite WHERE ev_class = reached.oid AND rulename = '_RETURN')
            UNION ALL
            SELECT refobjid FROM pg_depend
            WHERE classid = 'pg_proc'::regclass AND objid = reached.oid AND refobjid >= 16384
            UNION ALL
            SELECT named.oid
            FROM regexp_matches((SELECT prosrc FROM pg_proc WHERE oid = reached.oid),
                    '"([^"]+)"|([[:alnum:]_]+)', 'g') found,
                LATERAL (SELECT coalesce(found[1], lower(found[2]))::name) source(word),
                LATERAL (SELECT oid FROM pg_class WHERE relname = word
                    UNION ALL SELECT oid FROM pg_proc WHERE proname = word OFFSET 0) named
            WHERE named.oid >= 16384
            {children if with_children else ""}
        )) FROM reached
    ), found AS (SELECT ARRAY(SELECT oid FROM reached) AS oids)"""


def _any(catalog: str, condition: str) -> str:
    """Of the rows reached, each found by its index however small the catalog seems."""
    return (
        f"true = ANY (SELECT (SELECT {condition} FROM {catalog} WHERE oid = o) FROM unnest(oids) o)"
    )


# These see the present whatever the snapshot, or could call anything.
_DYNAMIC: Final = "prosrc ~* '(^|[^[:alnum:]_])execute[^[:alnum:]_]'"
_LIVE_FUNCTION: Final = _any("pg_proc", f"provolatile = 'v' OR {_DYNAMIC}")
_LIVE_RELATION: Final = _any("pg_class", "relkind IN ('f', 'S')")
_IS_LIVE: Final = f"({_LIVE_FUNCTION} OR {_LIVE_RELATION})"
# A snapshot shows a truncated or rewritten table as empty.
_WAS_REPLACED: Final = _any(
    "pg_class", "relfilenode <> 0 AND relfilenode IS DISTINCT FROM pg_relation_filenode(oid)"
)
_IS_NAMED: Final = _any("pg_class", "$1::jsonb ? relname::text")


class CheckSql:
    def __init__(self, number: int, query: str, tables: tuple[str, ...], codec: str) -> None:
        """Raises UnicodeEncodeError if the client's encoding cannot spell the check."""
        cursor = f'"pgguard.check.{number}"'
        reach = _reach(query, tables, True)
        facts = f"{reach} SELECT {_IS_LIVE}, {_WAS_REPLACED}, array_to_string(oids, ' ') FROM found"
        self._query = query
        self._codec = codec
        self.value = _rows_of(query).encode(codec)
        self.stop_unless_true = stop_if(
            b"ARRAY(SELECT pgguard_check::text FROM (%b\n) pgguard_check LIMIT 2) <> '{(t)}'"
            % query.encode(codec)
        )
        self.declare = (
            f"DECLARE {cursor} NO SCROLL CURSOR FOR "
            f"SELECT {_AS_XML.format('$1')}, {_AS_XML.format('$2')}"
        ).encode()
        self.declare_parameters = (self.value, _rows_of(facts).encode(codec))
        self.fetch = f"FETCH {cursor}".encode()
        self.value_if_live = (
            f"{_reach(query, tables, False)} "
            f"SELECT CASE WHEN {_IS_LIVE} THEN {_AS_XML.format('$1')} END FROM found"
        ).encode(codec)
        self.reaches_any = f"{reach} SELECT {_IS_NAMED} FROM found".encode(codec)

    def are_equal(self, columns: list[int]) -> bytes:
        """Compares $1 with $2, $3 with $4 and so on, as values of these columns' types."""
        names = ", ".join([f"c{column}" for column in range(max(columns) + 1)])
        typed = "coalesce((SELECT c{} FROM shape), ${})"
        tests = [
            f"{typed.format(column, 2 * at + 1)} = {typed.format(column, 2 * at + 2)}"
            for at, column in enumerate(columns)
        ]
        shape = f"WITH shape({names}) AS (SELECT * FROM ({self._query}\n) pgguard_check LIMIT 0)"
        return f"{shape} SELECT {' AND '.join(tests)}".encode(self._codec)


@lru_cache(maxsize=1024)
def check_sql(number: int, query: str, tables: tuple[str, ...], codec: str) -> CheckSql:
    return CheckSql(number, query, tables, codec)


def read_values(rows: list[bytes], codec: str) -> Values:
    records = [bytes.fromhex(row.decode()).decode(codec, "replace") for row in rows]
    return [[_field(match) for match in _FIELD.finditer(record)] for record in records]


def read_xml(xml: bytes | None, codec: str) -> Values:
    return read_values(_XML_VALUE.findall(xml or b""), codec)


def _field(match: re.Match[str]) -> str | None:
    return match[2] or None if match[1] is None else _ESCAPE.sub(r"\1", match[1])
