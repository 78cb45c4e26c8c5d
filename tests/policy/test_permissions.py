import pytest

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Profile
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect

CHECK = {"name": "c", "tables": ["public.t"], "after": "SELECT true"}


def permissions_of(**keys):
    return Rules(Profile(name="p", **keys)).permissions


def statement(sql):
    script = analyze(sql.encode(), Dialect())
    assert script.problem is None
    (only,) = script.statements
    return only


def refusal(sql, **keys):
    permissions = permissions_of(**keys)
    found = permissions.refusal(statement(sql))
    assert not (found and permissions.unrestricted)
    return found


def rule(sql, **keys):
    found = refusal(sql, **keys)
    return found and found.rule.value


def message(sql, **keys):
    found = refusal(sql, **keys)
    return f"{found.happened} {found.advice}"


def test_the_default_profile_needs_no_judging():
    assert permissions_of(statement_timeout="1s").unrestricted


@pytest.mark.parametrize(
    "sql", ["BEGIN", "ROLLBACK", "SET work_mem = 64", "DISCARD ALL", "SHOW pgguard.receipt"]
)
def test_transaction_and_session_statements_need_no_permission(sql):
    assert rule(sql, allow=[]) is None


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM hr.pay",
        "TABLE HR.PAY",
        'SELECT * FROM U&"h\\0072".pay',
        "SELECT * FROM somedb.hr.pay",
        "SELECT * FROM pay",
        "SELECT 1 ORDER BY (SELECT 1 FROM hr.pay)",
        "SELECT 1 UNION SELECT 1 FROM hr.pay",
        "WITH pay AS (SELECT * FROM pay) TABLE pay",
        "WITH pay AS (SELECT 1) TABLE hr.pay",
        "WITH pay AS (SELECT 1) DELETE FROM pay",
        "SELECT (WITH pay AS (SELECT 1) TABLE pay) FROM pay",
        "INSERT INTO public.t SELECT id FROM hr.pay",
        "MERGE INTO public.t USING hr.pay p ON p.id = t.id WHEN MATCHED THEN DELETE",
        "COPY hr.pay TO STDOUT",
        "COPY (TABLE hr.pay) TO STDOUT",
        "EXPLAIN SELECT * FROM hr.pay",
        "PREPARE p AS TABLE hr.pay",
        "DECLARE c CURSOR FOR TABLE hr.pay",
        "LOCK hr.pay",
        "TRUNCATE public.t, hr.pay",
        "DROP TABLE public.t, hr.pay",
        "COMMENT ON COLUMN hr.pay.id IS ''",
        "GRANT SELECT ON hr.pay TO PUBLIC",
        "CREATE VIEW public.v AS TABLE hr.pay",
        "CREATE TABLE public.u (id int REFERENCES hr.pay)",
        "ALTER TABLE hr.pay INHERIT public.t",
        "ALTER TABLE hr.pay RENAME TO open",
        "ALTER TABLE hr.pay SET SCHEMA public",
        "ALTER TABLE public.pay SET SCHEMA hr",
        "ALTER SCHEMA hr RENAME TO open",
        "DROP SCHEMA hr CASCADE",
        "DROP OWNED BY CURRENT_USER",
        "TRUNCATE public.t CASCADE",
        "GRANT SELECT ON ALL TABLES IN SCHEMA hr TO PUBLIC",
        "DO $$ BEGIN PERFORM FROM hr.pay; END $$",
        "CREATE FUNCTION public.f() RETURNS int LANGUAGE sql AS 'SELECT id FROM hr.pay'",
        "SELECT query_to_xml('TABLE hr.pay', true, true, '')",
        "SELECT table_to_xml('hr.pay', true, true, '')",
        "SELECT * FROM ts_stat('SELECT to_tsvector(name) FROM hr.pay')",
        "SELECT most_common_vals FROM pg_stats",
        "SELECT * FROM pg_catalog.pg_statistic",
        "SELECT * FROM pg_toast.pg_toast_16400",
    ],
)
@pytest.mark.parametrize("keys", [{"tables": ["public.*"]}, {"deny_tables": ["hr.pay"]}], ids=str)
def test_no_spelling_reaches_a_forbidden_table(sql, keys):
    assert rule(sql, **keys) == "not_allowed"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), 'hr.pay' AS pay FROM public.t pay /* hr.pay */",
        "WITH pay AS (TABLE public.t) TABLE pay",
        "WITH RECURSIVE pay AS (SELECT 1 UNION TABLE pay) TABLE pay",
        "SELECT * FROM public.t pay FOR UPDATE OF pay",
        "ALTER TABLE public.t RENAME TO u",
        "SELECT relname FROM pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace",
        "SELECT * FROM information_schema.columns",
    ],
)
@pytest.mark.parametrize("keys", [{"tables": ["public.*"]}, {"deny_tables": ["hr.*"]}], ids=str)
def test_what_only_looks_like_a_forbidden_table_is_allowed(sql, keys):
    assert rule(sql, **keys) is None


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM pg_catalog.pg_authid",
        "SELECT * FROM pg_catalog.pg_stat_activity",
        "SELECT * FROM pg_catalog.pg_largeobject",
        "SELECT * FROM information_schema.user_mapping_options",
        "SELECT * FROM pg_my_secrets",
        "UPDATE pg_catalog.pg_class SET relname = 'x' WHERE oid = 1",
    ],
)
def test_only_reading_the_structural_catalogs_is_implied(sql):
    assert rule(sql, tables=["public.*"]) == "not_allowed"


def test_a_catalog_can_be_denied_or_allowed_by_name():
    assert rule("TABLE pg_proc", deny_tables=["pg_catalog.pg_proc"]) == "not_allowed"
    assert rule("TABLE pg_catalog.pg_locks", tables=["pg_catalog.pg_locks"]) is None


def test_a_bare_name_passes_only_where_every_schema_would():
    assert rule("TABLE accounts", tables=["*.accounts"]) is None
    assert rule("TABLE accounts", deny_tables=["hr.pay"]) is None
    assert rule("TABLE accounts", tables=["*.accounts"], deny_tables=["hr.*"]) == "not_allowed"


@pytest.mark.parametrize(
    ("sql", "keys", "advice"),
    [
        ('TABLE a UNION TABLE "B"', {"tables": ["public.*"]}, 'public.a, public."B".'),
        ("TABLE a", {"tables": ["x.a", "y.b", "z.*"]}, "schema: x.a or z.a."),
        ("TABLE a", {"tables": ["tenant_*.*"]}, "a in tenant_*"),
        ("TABLE a", {"deny_tables": ["hr.*"]}, "schema: public.a."),
        ("TABLE pg_locks", {"tables": ["pg_catalog.pg_locks"]}, "pg_catalog.pg_locks."),
        ("TABLE pg_locks", {"deny_tables": ["hr.*"]}, "schema: pg_catalog.pg_locks."),
        ("TABLE pg_locks", {"tables": ["public.*"]}, "forbids using the table pg_locks."),
        ("TABLE a", {"tables": ["public.b"]}, "among public.b. If the task needs it, stop"),
        ("TABLE a", {"deny_tables": ["*.a"]}, "forbids using the table a. Use other tables."),
    ],
)
def test_the_refusal_of_a_bare_name_says_what_to_send(sql, keys, advice):
    assert advice in message(sql, **keys)


def test_capitals_never_weaken_a_rule():
    assert rule("TABLE public.pay", deny_tables=["Public.Pay"]) == "not_allowed"
    assert rule('TABLE public."Pay"', tables=["public.pay"]) == "not_allowed"


def test_a_dot_in_a_name_is_not_a_schema():
    assert rule('TABLE "public.x".t', tables=["public.*"]) == "not_allowed"
    assert rule('TABLE "public.t"', tables=["public.t"]) == "not_allowed"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT wipe(1)",
        "SELECT * FROM ops.wipe(1)",
        "CALL ops.wipe(1)",
        "SELECT (1).wipe",
        "SELECT g.wipe FROM abs(1) g",
        "SELECT 1 WHERE EXISTS (SELECT WIPE(1))",
        "PREPARE p AS SELECT wipe(1)",
        "CREATE TABLE u (id int DEFAULT wipe(1))",
        "ALTER FUNCTION ops.wipe RENAME TO tidy",
        "CREATE OPERATOR ### (function = ops.wipe, rightarg = int)",
        "DO $$ BEGIN PERFORM wipe(1); END $$",
    ],
)
@pytest.mark.parametrize("entry", ["wipe", "ops.wipe", "ops.wi*"])
def test_no_spelling_reaches_a_denied_function(sql, entry):
    assert rule(sql, deny_functions=[entry]) == "not_allowed"


def test_denying_a_schemas_functions_leaves_the_others_usable():
    keys = {"deny_functions": ["ops.*"]}
    assert rule("SELECT count(*), lower(t.name), public.f() FROM t", **keys) is None
    assert "with the function's schema" in message("SELECT f()", **keys)
    assert rule("SELECT pg_sleep(9)", deny_functions=["pg_catalog.pg_sleep"]) == "not_allowed"


@pytest.mark.parametrize(("version", "is_refused"), [(14, True), (18, False)])
def test_a_name_is_a_built_ins_only_on_the_servers_that_have_it(version, is_refused):
    (call,) = analyze(b"SELECT uuidv7()", Dialect(version=version)).statements
    assert (permissions_of(deny_functions=["public.*"]).refusal(call) is not None) == is_refused


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("DELETE FROM t", "missing_where"),
        ("UPDATE t SET id = 1 WHERE 1 = 1", "missing_where"),
        ("WITH d AS (DELETE FROM t WHERE true) SELECT 1", "missing_where"),
        ("PREPARE p AS DELETE FROM t", "missing_where"),
        ("EXPLAIN ANALYZE DELETE FROM t", "missing_where"),
        ("EXPLAIN DELETE FROM t", None),
        ("DELETE FROM t WHERE id = $1", None),
        ("INSERT INTO t VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 2", None),
    ],
)
def test_require_where(sql, expected):
    assert rule(sql, require_where=True) == expected


def test_truncate_exceeds_any_cap():
    assert rule("TRUNCATE t", max_rows_changed=10**9) == "too_many_rows"


@pytest.mark.parametrize(
    "keys",
    [
        {"check": [CHECK]},
        {"max_rows_changed": 1},
        {"max_rows_returned": 1},
        {"require_key": True},
        {"duplicate_window": "1m"},
    ],
    ids=str,
)
def test_two_phase_commit_cannot_bypass_what_happens_at_commit(keys):
    assert rule("PREPARE TRANSACTION 'x'", **keys) == "not_allowed"
    assert rule("COMMIT PREPARED 'x'", **keys) == "not_allowed"


@pytest.mark.parametrize("keys", [{"check": [CHECK]}, {"max_rows_changed": 1}], ids=str)
def test_a_held_cursor_cannot_write_after_the_checks(keys):
    assert rule("DECLARE c CURSOR WITH HOLD FOR SELECT debit(1)", **keys) == "not_allowed"
    assert rule("DECLARE c CURSOR WITH HOLD FOR TABLE t", **keys) is None
    assert rule("DECLARE c CURSOR FOR SELECT debit(1)", **keys) is None


@pytest.mark.parametrize(
    ("entry", "sql", "expected"),
    [
        ("pay", "SELECT pay(1)", True),
        ("pay", "CALL bank.pay(1)", True),
        ("bank.pay", "SELECT * FROM bank.pay(1)", True),
        ("bank.pay", "SELECT pay(1)", False),
        ("bank.pay", "SELECT other.pay(1)", False),
        ("pay", "SELECT pay(debit(1))", False),
        ("pay", "SELECT pay(id) FROM t", False),
    ],
)
def test_a_routine_is_a_lone_call_that_no_search_path_can_redirect(entry, sql, expected):
    assert permissions_of(routines=[entry]).is_routine(statement(sql)) is expected
