import pytest

from pgguard.sql.analysis import analyze, guess
from pgguard.sql.facts import Control, Dialect, Kind, Problem, Setting
from pgguard.sql.reader import too_large

PADDING = "1, " * 10_000


def summary(script):
    assert script.problem is not None
    left_open = False
    for statement in script.statements:
        if statement.control is not Control.NONE:
            left_open = statement.control is Control.BEGIN or statement.chain
    found = {
        "writes": any(each.kind is Kind.WRITE for each in script.statements),
        "sets": any(each.setting is not Setting.NONE for each in script.statements),
        "open": left_open,
    }
    return {name for name, holds in found.items() if holds}


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT * FORM t", ""),
        ("/* insert */ (SELECT 'delete; begin' FORM t)", ""),
        ("SELECT 'unfinished", ""),
        ("SELEC 1", "writes"),
        ("UPDAT t SET id = 1", "writes"),
        ("WITH d AS (DELETE FORM t) SELECT 1", "writes"),
        ("SELECT 1 INTO", "writes"),
        ("SET ROLE a b", "sets"),
        ("SELECT set_config('role' 'a')", "sets"),
        ("DO $$ BEGIN x; COMMIT; END $$ oops 1", "writes sets"),
        ("BEGIN; SELECT FORM FROM", "open"),
        ("START TRANSACTON", "open"),
        ("BEGIN UPDATE t SET id = 1", "open writes"),
        ("BEGIN; UPDAT t; COMMIT;", "writes"),
        ("BEGIN; UPDAT t; ROLLBACK WORK AND NO CHAIN", "writes"),
        ("BEGIN; UPDAT t; COMMIT AND CHAIN", "open writes"),
        ("BEGIN; UPDAT t; COMMIT; BEGIN", "open writes"),
        ("BEGIN; UPDAT t; ROLLBACK TO s", "open writes"),
        ("BEGIN; UPDAT t; END IF", "open writes"),
        ("BEGIN; CREATE FUNCTION f BEGIN ATOMIC SELECT 1; END", "open writes"),
        ("BEGIN; SELECT 'it's'; COMMIT", "open"),
        ("SELECT 'it's'; BEGIN; DELETE FROM t", "open writes"),
        ("SELECT 'a\\''; /* now */ BEGIN; SELECT ''' oops 1", "open"),
        ("\ufeffBEGIN; SELECT 1", "open"),
        (f"SELECT {PADDING};", ""),
        (f"SELECT {PADDING} INTO u", "writes"),
        (f"SELECT {PADDING}; BEGIN", "open writes"),
        (f"BEGIN; COMMIT; SELECT {PADDING}; BEGIN", "open writes"),
        ("SELECT FROM FROM;" * 300 + "BEGIN", "open writes"),
    ],
    ids=lambda value: value[:50],
)
def test_broken_text_is_guessed_on_the_safe_side(sql, expected):
    assert summary(analyze(sql.encode(), Dialect())) == set(expected.split())


def test_a_huge_text_is_left_open_only_if_it_could_hold_a_second_statement():
    problem = Problem(True, "the worker died")
    huge = b"SELECT " + b"1," * 4_000_000
    assert summary(guess(huge + b"1;\n", problem)) == {"writes"}
    assert summary(guess(huge + b"1; x", problem)) == {"writes", "sets", "open"}


def test_a_tail_that_was_never_seen_could_be_anything():
    script = too_large(b"SELECT 1", 20_000_000)
    assert summary(script) == {"writes", "sets", "open"}
    assert script.problem.too_large
    assert "20,000,000" in script.problem.detail
