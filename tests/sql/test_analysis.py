import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgguard.sql import limits
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect, Kind, Name, Script
from support.statements import STATEMENTS


def read(sql):
    return analyze(sql.encode(), Dialect())


@pytest.mark.parametrize("sql", ["", " \n", ";;", "/* a; b */", "-- c"])
def test_an_empty_text_has_no_statements(sql):
    assert read(sql) == Script(())


def test_the_pieces_tile_the_text():
    pieces = ["/* é */ SELECT ';' ;", "; -- é;\nDO $$;$$;", " COMMIT;; -- end"]
    text = "".join(pieces).encode()
    ends = analyze(text, Dialect()).ends
    assert [text[a:b].decode() for a, b in zip((0, *ends), ends, strict=False)] == pieces


def test_a_syntax_error_has_the_message_and_position_of_postgres():
    problem = read("SELECT 'é' a b").problem
    assert (problem.too_large, problem.position) == (False, 14)
    assert problem.detail == 'syntax error at or near "b"'
    assert read("SELECT (").problem.position == 9


def test_nothing_hides_behind_a_zero_byte():
    assert read("SELECT 1\0; DELETE FROM t").problem is not None


def test_a_byte_order_mark_is_named():
    assert "byte order mark" in read("\ufeffSELECT 1").problem.detail


@pytest.mark.parametrize(
    "sql",
    [
        " UNION ALL ".join(["TABLE secrets"] + ["SELECT 1"] * 4_000),
        "SELECT (TABLE secrets)" + " + 1" * 2_000,
        "SELECT 1 WHERE " + "(a = 1 OR (b = 2 AND " * 1_000 + "(TABLE secrets)" + "))" * 1_000,
        "SELECT " + "abs(" * 1_000 + "(TABLE secrets)" + ")" * 1_000,
        "SELECT * FROM " + "(SELECT '{\"' FROM " * 500 + "secrets" + ") x" * 500,
    ],
    ids=["union", "terms", "conditions", "calls", "subqueries"],
)
def test_a_deep_statement_is_read_to_the_bottom(sql):
    script = read(sql)
    assert script.problem is None
    assert script.statements[0].tables == (Name("", "secrets"),)


@pytest.mark.parametrize(
    ("sql", "limit"),
    [
        ("SELECT 1" + "+1" * 2_600, limits.MAX_DEPTH),
        ("SELECT 1" + "+1" * 200_000, limits.MAX_DEPTH),
        ("SELECT " + "(" * 50_000 + "1" + ")" * 50_000, limits.MAX_DEPTH),
        ("SELECT a" + ",a" * 500_000, limits.MAX_TOKENS),
        ("END;" * 50_001, limits.MAX_STATEMENTS),
        ("".join(f"SHOW a{n};" for n in range(2_501)), limits.MAX_DISTINCT_STATEMENTS),
        ("DROP TABLE t" + "".join(f",t{n}" for n in range(10_000)), limits.MAX_NAMES),
        (" " * (limits.MAX_SQL_BYTES + 1), limits.MAX_SQL_BYTES),
    ],
    ids=["depth", "terms", "parentheses", "tokens", "statements", "distinct", "names", "bytes"],
)
def test_past_a_limit_is_too_large_and_names_the_limit(sql, limit):
    problem = read(sql).problem
    assert problem.too_large
    assert f"{limit:,}" in problem.detail


def test_statements_that_differ_in_constants_are_pickled_once():
    script = read("".join(f"INSERT INTO t VALUES ({n}, 'a{n}');" for n in range(2_000)))
    pickled = pickle.dumps(script)
    assert len(script.statements) == 2_000
    assert len(pickled) < 10 * 2_000
    assert pickle.loads(pickled) == script


def test_every_fact_survives_pickling():
    script = read(";\n".join(case.sql.rstrip(";") for case in STATEMENTS))
    assert [each.kind for each in script.statements] == [case.kind for case in STATEMENTS]
    assert pickle.loads(pickle.dumps(script)) == script
    broken = read("SELEC")
    assert pickle.loads(pickle.dumps(broken)) == broken


@given(st.sampled_from(STATEMENTS), st.integers(0, 80), st.integers(0, 8), st.binary(max_size=3))
def test_damaged_text_never_raises(case, at, length, noise):
    text = case.sql.encode()
    script = analyze(text[:at] + noise + text[at + length :], Dialect())
    assert all(isinstance(each.kind, Kind) for each in script.statements)
    assert script.problem is None or "cannot judge" not in script.problem.detail
