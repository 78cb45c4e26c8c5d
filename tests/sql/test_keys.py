import pytest

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect
from pgguard.sql.keys import key_problem


def statements(sql):
    return analyze(sql.encode(), Dialect()).statements


@pytest.mark.parametrize(
    ("sql", "key"),
    [
        ("/* pgguard key='a' */ BEGIN", "a"),
        ("BEGIN /*pgguard key = 'a'*/", "a"),
        ("BEGIN; /* pgguard key='a' */", "a"),
        ("-- pgguard key='a'\r\nBEGIN", "a"),
        ("/* PGGUARD KEY='A' */ BEGIN", "A"),
        ("/* pgguard key='it''s é' */ BEGIN", "it's é"),
        ("/* pgguard key='a' */ BEGIN /* pgguard key='a' */", "a"),
        ("/* pgguard key='a' */ SET LOCAL pgguard.key = 'a'", "a"),
        (f"/* pgguard key='{'é' * 200}' */ BEGIN", "é" * 200),
        ("SELECT '/* pgguard key=''a'' */'", ""),
        ("SELECT $$/* pgguard key='a' */$$", ""),
        ("SELECT 1 AS \"/* pgguard key='a' */\"", ""),
        ("/* runs through pgguard */ BEGIN", ""),
        ("/* pgguard refuses lone writes */ BEGIN", ""),
    ],
)
def test_a_key_is_read_from_real_comments_only(sql, key):
    (statement,) = statements(sql)
    assert (statement.key, statement.key_problem) == (key, "")


@pytest.mark.parametrize(
    "comment",
    [
        "/* pgguard key='' */",
        "/* pgguard key=' ' */",
        "/* pgguard key=secret */",
        '/* pgguard key="secret" */',
        "/* pgguard key='secret */",
        "/* pgguard key */",
        "/* pgguard: key='secret' */",
        "/* pgguard.key='secret' */",
        "/* pgguard_key='secret' */",
        "/* pgguard kye='secret' */",
        "/** pgguard key='secret' */",
        "/* pgguard key=\u2018secret\u2019 */",
        "/* pgguard key='secret' and more */",
        "/* retry with pgguard key='secret' */",
        "/* /* pgguard key='secret' */ */",
        "/* pgguard digest='secret' */",
        "/* pgguard key='secret' digest='' */",
        "/* pgguard key='secret\n' */",
        "/* pgguard key='secret' */ /* pgguard key='b' */",
        "/* pgguard key='a' digest='1' */ /* pgguard key='a' digest='2' */",
        f"/* pgguard key='{'k' * 201}' */",
        f"/* pgguard key='{'k' * 20_000}' */",
    ],
    ids=lambda comment: comment[:50],
)
def test_a_bad_key_comment_is_never_ignored_or_quoted(comment):
    (statement,) = statements(f"{comment} BEGIN")
    assert statement.key_problem
    assert "secret" not in statement.key_problem
    assert statement.key == ""


def test_a_comment_and_a_setting_must_agree():
    (statement,) = statements("/* pgguard key='a' */ SET LOCAL pgguard.key = 'b'")
    assert "two different keys" in statement.key_problem


def test_a_key_belongs_to_the_statement_after_it():
    found = statements("SELECT 1; /* pgguard key='a' */ ; BEGIN; SELECT 2")
    assert [statement.key for statement in found] == ["", "a", ""]


def test_a_key_with_no_statement_is_a_problem():
    (statement,) = statements("/* pgguard key='a' */;")
    assert "no statement" in statement.key_problem


def test_a_key_from_elsewhere_is_held_to_the_same_rules():
    assert key_problem("deploy-42") == ""
    assert all(map(key_problem, ["", "k" * 201, "a\tb", "a\x85"]))
