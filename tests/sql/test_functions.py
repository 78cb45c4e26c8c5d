import pytest

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect
from pgguard.sql.functions import Effect, effect_of


def one(sql, version=18):
    (statement,) = analyze(sql.encode(), Dialect(version=version)).statements
    return statement


def test_the_list_knows_every_documented_function_of_the_server(db):
    names = db.column(
        """
        SELECT DISTINCT proname::text FROM pg_proc
        WHERE pronamespace = 'pg_catalog'::regnamespace AND proname ~ '^(pg_|lo_|json|array_|to_)'
          AND NOT 'internal'::regtype = ANY (proargtypes)
        """
    )
    assert len(names) > 400
    assert [name for name in names if effect_of("pg_catalog", name) is Effect.UNKNOWN] == []


def test_no_function_that_the_server_marks_as_writing_is_harmless(db):
    # A function that writes must be marked parallel unsafe. These are too, but only read.
    readers = {"currval", "lastval", "currtid2", "loread", "pg_export_snapshot"}
    readers |= {"pg_replication_origin_progress", "pg_replication_origin_session_progress"}
    readers |= {"pg_sequence_last_value", "pg_get_sequence_data"}
    readers |= {"lo_open", "lo_close", "lo_get", "lo_lseek", "lo_lseek64", "lo_tell", "lo_tell64"}
    unsafe = db.column(
        "SELECT proname::text FROM pg_proc WHERE provolatile = 'v' AND proparallel = 'u'"
    )
    assert "lo_unlink" in unsafe
    assert {name for name in unsafe if effect_of("pg_catalog", name) is Effect.HARMLESS} <= readers


def test_what_only_serves_an_operator_or_a_type_needs_its_schema_to_be_harmless(db):
    names = db.column(
        """
        SELECT proname::text FROM pg_proc
        WHERE obj_description(oid, 'pg_proc') ~ '^(implementation of|I/O)' AND proname !~ '^pg_'
        """
    )
    assert {"charge", "cash_out", "record_send"} <= set(names)
    harmless = {name for name in names if effect_of("", name) is Effect.HARMLESS}
    documented = {"array_cat", "starts_with", "tsquery_phrase"}
    assert harmless - documented == {"jsonb_exists", "jsonb_exists_all", "jsonb_exists_any"}
    assert one("SELECT pg_catalog.charge('a', 'b')").plain


@pytest.mark.parametrize(
    "call",
    [
        "count(*)",
        "concat(1, 2, 3, 4, 5, 6)",
        "format('a')",
        "make_interval(days => 1)",
        "make_timestamp(1, 2, 3, 4, 5, 6)",
        "percentile_cont(0.5) WITHIN GROUP (ORDER BY 1)",
        "string_agg('a', ',' ORDER BY 1)",
        "hashtext('a'), log(2), pg_sleep('0'), date('2020-01-01')",
        "substring('a' SIMILAR 'b' ESCAPE 'c'), 'a' IS NORMALIZED, (1, 2) OVERLAPS (3, 4)",
    ],
)
def test_each_way_to_call_a_harmless_built_in_is_plain(call):
    assert one(f"SELECT {call}", 14).plain


@pytest.mark.parametrize(
    "call", ["uuidv7()", "random(1, 6)", "log('a')", "age(1, 2, 3)", "set_config('a', 'b')"]
)
def test_a_call_that_fits_no_built_in_of_the_server_might_write(call):
    statement = one(f"SELECT {call}", 16)
    assert statement.may_write
    assert statement.namesakes == (statement.routine.name,)
    assert one(f"EXPLAIN SELECT {call}", 16).may_write


@pytest.mark.parametrize("call", ["pg_advisory_lock('1')", "lo_create('1')", "nextval()"])
def test_no_form_of_a_call_hides_a_danger(call):
    assert one(f"SELECT {call}").escapes_read_only
