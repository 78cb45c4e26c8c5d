from hypothesis import given, settings
from hypothesis import strategies as st

from pgguard.sql.analysis import analyze
from pgguard.sql.bulk import LONG_TEXT, thin
from pgguard.sql.facts import Dialect, Name

CONSTANTS = [
    "1",
    "-2.5",
    "'a'",
    "'a'',1'",
    r"E'\',1'",
    r"'\'",
    "NULL",
    "$1",
    "'é'::text",
    "(1,'a')",
]
OTHERS = [
    *[
        "f(1,2,3,4,5)",
        "(TABLE secrets)",
        "1+g()",
        "'a'\n',1,'",
        "1 /* ,1,1,1,1,1, */",
        "$$,1,1,1,1,$$",
    ],
    *["E'a'\n'\\',1,1,1,1,'", '"1,1,1,1,1,"', "1 -- ,1,1,1,1,'\n", "set_config('a.b','c',true)"],
    *["(WITH secrets AS (SELECT 1) SELECT 1,1,1,1,1)", "(1,(TABLE secrets))", "1; SELECT 1", "1 1"],
]
items = st.lists(st.sampled_from(CONSTANTS * 4 + OTHERS), min_size=5, max_size=25).map(",".join)


@settings(max_examples=150)
@given(st.sampled_from(["SELECT {}", "DELETE FROM t WHERE a IN ({}); END"]), items)
def test_thinning_never_changes_a_result(template, listed):
    text = template.format(listed).encode()
    short = analyze(text, Dialect())
    long = analyze(text + b"/*" + b" " * LONG_TEXT + b"*/", Dialect())
    assert long.problem == short.problem
    if short.problem is None:
        assert (long.statements, long.ends[:-1]) == (short.statements, short.ends[:-1])


def test_a_bulk_insert_is_read_without_its_rows():
    rows = "(1, 'é', NULL, '{}'::jsonb)," * 20_000
    text = f"INSERT INTO t VALUES {rows} ((TABLE secrets))".encode()
    assert len(b"".join(thin(text).split())) < 500
    assert analyze(text, Dialect()).statements[0].tables == (Name("", "t"), Name("", "secrets"))
