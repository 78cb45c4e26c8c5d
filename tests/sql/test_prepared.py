import pytest

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Control, Dialect, Kind, Naming, Setting
from pgguard.sql.prepared import resolve


def one(sql):
    (statement,) = analyze(sql.encode(), Dialect()).statements
    return statement


def run(outer, inner):
    return resolve(one(outer), inner and one(inner))


def test_execute_is_what_it_runs():
    statement = run("EXECUTE p(1)", "DELETE FROM t")
    assert (statement.kind, statement.command) == (Kind.WRITE, "DELETE")
    assert statement.plain
    assert statement.counts_rows
    assert statement.missing_where
    assert list(map(str, statement.targets)) == ["t"]
    assert statement.naming is Naming.NONE
    assert run("EXECUTE p", "SELECT 1").kind is Kind.READ
    assert run("EXECUTE p", "COMMIT").control is Control.COMMIT


def test_the_arguments_of_execute_count():
    statement = run("EXECUTE p(nextval(set_config('a.b', 's', false)))", "SELECT f($1)")
    assert list(map(str, statement.functions)) == ["nextval", "set_config", "f"]
    assert (statement.escapes_read_only, statement.setting) == ("nextval", Setting.LASTING)
    assert statement.routine is None
    assert run("EXECUTE p(debit(1))", "SELECT $1").may_write
    assert not run("EXECUTE p(pg_advisory_unlock(1))", "SELECT $1").may_write
    assert run("EXECUTE p(1)", "SELECT f($1)").routine.name == "f"


def test_a_key_on_either_counts_and_two_must_agree():
    keyed = "/* pgguard key='a' */ "
    assert run(keyed + "EXECUTE p", "DELETE FROM t").key == "a"
    assert run("EXECUTE p", keyed + "DELETE FROM t").key == "a"
    assert run("/* pgguard key='b' */ EXECUTE p", keyed + "DELETE FROM t").key_problem


def test_explain_runs_it_only_with_analyze():
    planned = run("EXPLAIN EXECUTE p", "DELETE FROM t")
    assert (planned.kind, planned.targets, len(planned.tables)) == (Kind.READ, (), 1)
    analyzed = run("EXPLAIN ANALYZE EXECUTE p", "DELETE FROM t")
    assert (analyzed.kind, analyzed.counts_rows) == (Kind.WRITE, False)
    assert run("EXPLAIN ANALYZE EXECUTE p", "SELECT 1").kind is Kind.READ


def test_create_table_as_execute_stays_ddl():
    for outer in ("CREATE TABLE u AS EXECUTE p", "EXPLAIN ANALYZE CREATE TABLE u AS EXECUTE p"):
        statement = run(outer, "TABLE t")
        assert (statement.kind, list(map(str, statement.tables))) == (Kind.DDL, ["u", "t"])


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("EXECUTE p", None),
        ("EXECUTE p", "EXECUTE q"),
        ("EXPLAIN ANALYZE EXECUTE p", "COMMIT"),
        ("FETCH c", "ROLLBACK"),
        ("FETCH c", "FETCH d"),
    ],
)
def test_what_cannot_be_known_is_an_opaque_write(outer, inner):
    statement = run(outer, inner)
    assert (statement.kind, statement.plain) == (Kind.WRITE, False)
    assert (statement.control, statement.naming) == (Control.NONE, Naming.NONE)
    assert statement.hides_sql


def test_fetch_is_what_its_portal_holds():
    assert run("FETCH c", "DELETE FROM t RETURNING id").kind is Kind.WRITE
    unknown = run("FETCH c", None)
    assert (unknown.kind, unknown.plain) == (Kind.READ, True)


def test_an_inner_statement_keeps_its_own_name():
    statement = run("EXECUTE p", "DEALLOCATE q")
    assert (statement.naming, statement.name) == (Naming.DEALLOCATE, "q")
