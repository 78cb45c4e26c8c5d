from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pglast.parser import ParseError, scan

from pgguard.sql import lexer
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect

FRAGMENTS = [
    *["'", "''", "\\", "\\'", "e'", "E'", "'a'", '"', '"a"', "$$", "$a$", "$é$", "$1", "a$"],
    *["--", "/*", "*/", "-", "/", "*", "1", "1.5", ".5", "1e-3", "0x1e"],
    *["é", "a", "e", ";", " ", " ", "\n", "\r", "'\n'", "' --c\n'", ",", "+"],
]
HIDDEN = {"SCONST", "ICONST", "FCONST", "SQL_COMMENT", "C_COMMENT"}


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join))
def test_constants_and_comments_are_where_postgres_finds_them(text):
    try:
        scanned = scan(text)
    except ParseError:
        return
    # No statement has a constant right against another constant or a parameter.
    values = [token for token in scanned if token.name in ("SCONST", "ICONST", "FCONST", "PARAM")]
    assume(all(a.end + 1 < b.start for a, b in pairwise(values)))
    expected = {
        at for token in scanned if token.name in HIDDEN for at in range(token.start, token.end + 1)
    }
    utf8 = text.encode()
    found = {
        at
        for kind, start, end in lexer.tokens(utf8)
        if kind != lexer.QUOTED_NAME
        for at in range(len(utf8[:start].decode()), len(utf8[:end].decode()))
    }
    assert found == expected


def redacted(sql):
    return " | ".join(each.redacted for each in analyze(sql.encode(), Dialect()).statements)


def test_redaction_keeps_the_statement_readable():
    sql = """ UPDATE "a'1" /* c */ SET b2 = 'x', c = $1\n  WHERE d = -1.5e+3; -- e"""
    assert redacted(sql) == """UPDATE "a'1" SET b2 = ?, c = $1 WHERE d = -?"""


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 'secret', E'\\'secret', U&'secret', N'secret', 'a''secret'",
        "SELECT E'a'\n'\\'secret'",
        "SELECT $$secret$$, $a$ $$ secret $a$",
        "SELECT 4242, 1.4242, .4242, 1e-4242, 0x4242, 1_4242, x'4242', a[1:4242] LIMIT.4242",
        "SELECT 1 /* /* */ secret */ -- secret",
        "SELECT 1 AS \"'\", 'secret', 2 AS \"--\", '\nsecret'",
        "SELECT 1 +-- secret\n 2 */* secret */ 3",
        "DO $$ BEGIN PERFORM secret(); END $$",
        "CREATE ROLE r PASSWORD 'secret'",
        "CREATE SUBSCRIPTION s CONNECTION 'password=secret' PUBLICATION p",
        "SET app.token = secret",
        'ALTER ROLE r SET app.token TO "secret"',
        "PREPARE p AS SELECT 'secret'",
        "/* pgguard key='secret' */ BEGIN",
        "secret",
        "SELECT secret FROM",
        "SELECT 'it's secret'; secret",
        "CREATE ROLE r PASSWORD secret",
        "SELECT " + "1," * 5000 + "'secret'",
    ],
    ids=lambda sql: sql[:40],
)
def test_no_constant_or_comment_survives_redaction(sql):
    text = redacted(sql)
    assert text
    assert "secret" not in text
    assert "4242" not in text


def test_redaction_is_cut():
    assert len(redacted("SELECT " + "é, " * 5000 + "1")) == lexer.REDACTED_LENGTH
