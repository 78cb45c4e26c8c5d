import dataclasses
import re

import psycopg
import pytest
from pglast import ast, parse_sql

from pgguard.sql.analysis import analyze
from pgguard.sql.classify import classify
from pgguard.sql.facts import Dialect, Kind, Name, Statement
from pgguard.sql.statement_types import STATEMENT_TYPES
from support.statements import STATEMENTS

UNLISTED_FACTS = {
    "search_paths",
    "likely_commits",
    "frames_rows",
    "temporary",
    "sweeps",
    "kind",
    "command",
    "redacted",
    "modes",
    "body",
    "functions",
    "fields",
}
# These have tables of their own, in test_settings.py and test_destruction.py.
UNLISTED_FACTS |= {"settings", "setting_parameters", "set_configs", "destroys", "restructures"}
# What these lead to is tested against a server.
UNLISTED_FACTS |= {"set_to", "setvals", "assigns", "accumulates", "recomputes", "may_truncate"}
UNLISTED_FACTS |= {"doom"}
REASONS = {"hides_sql", "escapes_read_only", "key_problem"}
# Nodes that are named like statements, but are only ever parts of one.
FRAGMENTS = {"RawStmt", "PLAssignStmt", "ReplicaIdentityStmt", "ReturnStmt", "SetOperationStmt"}


def one(sql):
    script = analyze(sql.encode(), Dialect())
    assert script.problem is None
    (statement,) = script.statements
    return statement


def facts_of(statement):
    facts = {}
    for field in dataclasses.fields(Statement):
        value = getattr(statement, field.name)
        if field.name in UNLISTED_FACTS or value == field.default:
            continue
        if isinstance(value, tuple):
            value = set(map(str, value))
        elif isinstance(value, Name):
            value = str(value)
        facts[field.name] = True if field.name in REASONS else value
    return facts


@pytest.mark.parametrize("case", STATEMENTS, ids=lambda case: case.sql)
def test_a_statement_has_its_kind_and_exactly_its_facts(case):
    statement = one(case.sql)
    assert (statement.kind, facts_of(statement)) == (case.kind, case.facts)
    assert re.fullmatch(r"[A-Z]+( [A-Z]+)*", statement.command)


def test_every_statement_type_of_the_parser_is_listed():
    in_parser = {name for name in dir(ast) if name.endswith("Stmt")} - FRAGMENTS
    assert set(STATEMENT_TYPES) == in_parser


def test_every_statement_type_has_a_case():
    covered = {type(parse_sql(case.sql)[0].stmt).__name__ for case in STATEMENTS}
    assert covered == set(STATEMENT_TYPES)
    assert len(STATEMENTS) >= 200


def test_an_unlisted_statement_type_is_admin():
    statement = classify({"RepackStmt": {"relation": {"relname": "t"}}}, "")
    assert (statement.kind, statement.tables) == (Kind.ADMIN, (Name("", "t"),))


@pytest.mark.parametrize(
    ("sql", "command"),
    [
        ("with d as (delete from t returning 1) select 1", "DELETE"),
        ("drop materialized view v", "DROP MATERIALIZED VIEW"),
        ("alter table t rename a to b", "ALTER TABLE"),
        ("create table u as select 1", "CREATE TABLE AS"),
        ("create procedure p() as ''", "CREATE PROCEDURE"),
        ("revoke r from q", "REVOKE"),
        ("vacuum analyze", "VACUUM"),
    ],
)
def test_the_command_says_what_was_done(sql, command):
    assert one(sql).command == command


def test_begin_keeps_its_modes_and_the_last_of_each_wins():
    statement = one("begin read write isolation level repeatable read, read only not deferrable")
    assert statement.modes == "READ ONLY, ISOLATION LEVEL REPEATABLE READ, NOT DEFERRABLE"


def test_functions_are_found_at_any_depth():
    statement = one("select abs((select s.f(g()))) from h() where (1).i and json_value(a, '$')")
    assert set(map(str, statement.functions)) == {"abs", "s.f", "g", "h", "i", "json_value"}


@pytest.mark.parametrize("prefix", ["", "explain ", "prepare p as "])
def test_a_dotted_column_is_noted_since_it_could_be_a_call(prefix):
    assert one(prefix + "select t.wipe, id, t.*, s.t.a from t").fields == ("a", "wipe")


def test_prepare_carries_its_body():
    statement = one("prepare p as insert into t values (f())")
    assert statement.body.kind is Kind.WRITE
    assert statement.functions == statement.body.functions == (Name("", "f"),)


def refused_in_a_block(connection, sql):
    connection.execute("BEGIN")
    try:
        connection.execute(sql, prepare=False)
    except psycopg.Error as error:
        return "cannot run inside a transaction block" in str(error)
    finally:
        connection.execute("ROLLBACK")
    return False


def test_standalone_agrees_with_the_server(db):
    # Left out: what signals a process, outlives the block, streams, or needs a live subscription.
    left_out = re.compile(
        r"_backend|pg_stat_reset|PREPARE TRANSACTION|CHECKPOINT|STD(IN|OUT)"
        r"|(ALTER|DROP) SUBSCRIPTION"
    )
    with psycopg.connect(db.admin_dsn, autocommit=True) as connection:
        disagreements = [
            case.sql
            for case in STATEMENTS
            if not left_out.search(case.sql)
            and refused_in_a_block(connection, case.sql) != one(case.sql).standalone
        ]
    assert disagreements == []
