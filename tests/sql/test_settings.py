import pytest

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect
from pgguard.sql.prepared import resolve, with_bound_settings
from pgguard.sql.reader import Reader
from pgguard.wire import frontend, values


def one(sql):
    (statement,) = analyze(sql.encode(), Dialect()).statements
    return statement


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ('SET "App".Tenant = 1', "app.tenant"),
        ("RESET work_mem", "work_mem"),
        ("RESET ALL", "*"),
        ("DISCARD ALL", "*"),
        ("DISCARD PLANS", ""),
        ("SET LOCAL ROLE NONE", "role"),
        ("SET SESSION AUTHORIZATION a", "session_authorization role"),
        ("SET SCHEMA 'a'", "search_path"),
        ("SET TIME ZONE 'UTC'", "timezone"),
        ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "transaction_isolation"),
        ("SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY", "default_transaction_read_only"),
        ("SET TRANSACTION SNAPSHOT '1'", ""),
        ("SET LOCAL pgguard.key = 'k'", ""),
        ("SELECT set_config('A.b'::text, 'x', true), set_config(n, 'x', true) FROM t", "a.b ?"),
        ("SELECT set_config($1, $2, true)", "?"),
        ("UPDATE pg_settings SET setting = 'a' WHERE name = 'search_path'", "search_path"),
        ("UPDATE pg_settings SET setting = 'a' WHERE name = 'x' OR true", "?"),
        ("EXPLAIN SELECT set_config('a.b', 'x', true)", ""),
        ("EXPLAIN ANALYZE SELECT set_config('a.b', 'x', true)", "a.b"),
        ("PREPARE p AS SELECT set_config('a.b', 'x', true)", ""),
        ("ALTER ROLE r SET search_path = a", ""),
    ],
)
def test_a_statement_lists_the_settings_that_it_sets(sql, names):
    assert set(one(sql).settings) == set(names.split())


def test_texts_of_one_shape_keep_their_own_settings():
    reader = Reader()
    for sql in (
        b"SELECT set_config('%b', '', true)",
        b"UPDATE pg_settings SET a=1 WHERE name='%b'",
    ):
        for name in ("a.b", "role"):
            assert reader.read(sql % name.encode(), Dialect()).statements[0].settings == (name,)


@pytest.mark.parametrize(
    ("bound", "name", "escapes", "dialect"),
    [
        ([b"Statement_Timeout", b"0"], "statement_timeout", False, False),
        ([b"transaction_read_only", b"off"], "transaction_read_only", True, False),
        ([b"transaction_read_only", b"on"], "transaction_read_only", False, False),
        ([b"client_encoding", b"GBK"], "client_encoding", False, True),
        ([b"transaction_read_only ", b"off"], "?", True, True),  # as bpchar, it loses the blank
        ([None, None], "?", True, True),
        ([], "?", True, True),
    ],
)
def test_set_config_is_judged_on_its_bound_name(bound, name, escapes, dialect):
    unbound = one("SELECT set_config($1::text, $2, true)")
    assert (unbound.setting_parameters, unbound.escapes_read_only) == ((1,), "set_config")
    statement = with_bound_settings(unbound, bound)
    assert (statement.settings, statement.setting_parameters) == ((name,), ())
    assert (bool(statement.escapes_read_only), statement.changes_dialect) == (escapes, dialect)


def test_a_bound_name_clears_nothing_else():
    def bind(rest, name=b"a.b"):
        return with_bound_settings(one(f"SELECT set_config($1, '0', true), {rest}"), [name])

    assert bind("nextval('s')").escapes_read_only == "nextval"
    assert bind("set_config('transaction_read_only', 'off', true)").escapes_read_only
    assert bind("set_config(lower($1), 'x', true)").changes_dialect
    assert bind("1", b"pgguard.key").key_problem


def test_only_the_statements_own_parameters_are_bound():
    inner = one("PREPARE p AS SELECT set_config($1, $2, true)").body
    statement = resolve(one("EXECUTE p(set_config('a.b', 'x', true), 'off')"), inner)
    assert with_bound_settings(statement, [b"a.c", b"x"]).settings == ("a.b", "?")
    function = one("CREATE FUNCTION f(text) RETURNS text RETURN set_config($1, 'x', true)")
    assert not function.setting_parameters


@pytest.mark.parametrize(
    ("given", "formats"), [([], [0, 0, 0]), ([1], [1, 1, 1]), ([0, 1, 0], [0, 1, 0])]
)
def test_a_bind_gives_the_values_that_have_arrived_whole(given, formats):
    sent = [b"ab", None, b"c" * 50]
    fields = [{"length": len(value) if value else -1, "data": value} for value in sent]
    bind = frontend.Bind.build(
        portal=b"p", statement=b"s", formats=given, values=fields, result_formats=[1]
    )
    assert values.bound(bind) == (formats, sent)
    assert values.bound(bind[:-10]) == (formats[:2], sent[:2])
