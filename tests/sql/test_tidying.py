import pytest

from pgguard.sql.assignments import assigned
from pgguard.sql.tidying import MAX_TIDIED_BYTES, tidy


@pytest.mark.parametrize(
    ("text", "tidied"),
    [
        ("/* k */ UPDATE\n\tt  SET a=1 -- why\n ; ", "UPDATE t SET a=1"),
        (
            "SELECT '  /* x */ ', \"a  b\", $$ --  y $$",
            "SELECT '  /* x */ ', \"a  b\", $$ --  y $$",
        ),
        ("SELECT 1 -/**/- 1, 'a'\n'b'", "SELECT 1 - - 1, 'a'\n'b'"),
    ],
)
def test_only_comments_and_spacing_are_dropped(text, tidied):
    assert tidy(text.encode()).decode() == tidied


def test_a_long_comment_never_turns_into_sql():
    text = b"--" + b" " * MAX_TIDIED_BYTES + b"harmless\nDELETE FROM t"
    assert tidy(b"/* key */ " + text) == text


@pytest.mark.parametrize(
    ("sql", "constants", "parameters"),
    [
        ("UPDATE t SET b = 'é', at = -1.5 WHERE at = 2", ["-1.5"], []),
        ("UPDATE t SET (b, at) = (1, timestamp 'x')", ["'x'"], []),
        ("UPDATE t SET (b, at) = (SELECT 1, 2)", [], []),
        ("UPDATE t SET at = 1 + 2, b = 3", [], []),
        ("UPDATE t SET at[1] = 2", [], []),
        ("UPDATE u SET at = 2", [], []),
        ("UPDATE t SET at = CAST($2 AS date), b = $1", [], [2]),
        ("UPDATE t SET at = $1 WHERE b < $01", [], []),
        ("INSERT INTO t (at, b) VALUES (E'\\'', 1), (NULL, 2), (now(), 3)", ["E'\\''", "NULL"], []),
        ("INSERT INTO t (at) VALUES ($1) ON CONFLICT (b) DO UPDATE SET at = $1", [], [1]),
        ("INSERT INTO t VALUES (1)", [], []),
        ("WITH w AS (UPDATE t SET at = 1) SELECT", [], []),
    ],
)
def test_only_a_columns_whole_value_is_found(sql, constants, parameters):
    text = sql.encode()
    found = assigned(text, lambda column: column == "t.at")
    assert [text[start:end].decode() for start, end, _ in found.constants] == constants
    assert list(found.parameters) == parameters
