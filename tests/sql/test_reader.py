import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect
from pgguard.sql.reader import Reader, is_sensitive
from support.statements import STATEMENTS

UTF8 = Dialect()
DIALECTS = [
    UTF8,
    UTF8,
    Dialect("SJIS"),
    Dialect("LATIN1"),
    Dialect("EUC_TW"),
    Dialect("UTF8", False),
]
TEMPLATES = [
    b"SELECT @, @ FROM t WHERE id = @",
    b"SELECT @@@",
    b"SELECT a@, $@, e@, @e, U&@, x@, .@, @.",
    b"SELECT e@ -@",
    b"SELECT U&@",
    b"SELECT U&'a' UESCAPE @",
    b"SELECT 1::float(@)",
    b"SELECT 1::varchar(@), a[@:@]",
    b"SELECT interval @ second(@)",
    b"SELECT @\n@",
    b'SELECT @ AS "@"',
    b"SELECT $$@$$, $a$@$a$",
    b"SELECT @ /* pgguard key=@ */",
    b"SELECT @ -- pgguard key=@",
    b"/* pgguard key=@ */ UPDATE t SET a = @",
    b"BEGIN /* pgguard key=@ */; SELECT @; COMMIT",
    b"/* pgguard key='a' */ /* pgguard key=@ */ SELECT @",
    b"/* pgguard key='a' */ SET LOCAL pgguard.key = @",
    b"SELECT e/* pgguard key='a' */@",
    b"PREPARE p /* pgguard key=@ */ AS SELECT @",
    b"/* pgguard key=@ */ ;",
    b' \t SELECT  @,\x0b@ \r\n AS "a  \x1c b" ; ;\n',
    b"SELECT @; DELETE FROM t WHERE @",
    b"SELECT set_config(@, @, true)",
    b"WITH a AS (SELECT pg_catalog.set_config(@, @, @)) TABLE a",
    b"SELECT * FROM json_table(@, @ COLUMNS (a int PATH @))",
    b"DELETE FROM t@ WHERE id = @ OR @",
    b"INSERT INTO t VALUES (@), (f(@))",
    b"EXPLAIN (ANALYZE @) DELETE FROM t",
    b"SET LOCAL pgguard.key = @",
    b"SET transaction_read_only = @",
]
CONSTANTS = [
    *b"0 1 54 007 2147483647 2147483648 99999999999999999999 1.5 1. 1e3 1_0 0x1 -1 - true".split(),
    *b"'' 'a' 'a''b' 'on' 'off' 'false' 'transaction_read_only' 'pgguard.key'".split(),
    *[b"';'", b"'--'", b"'\"'"],
    *[b"'\\'", b"'\\x'", b"'\xc3\xa9'", b"'\xe9'", b"'\x95\\'", b"'\0'", b"'", b"\x01", b"\x02"],
]


@settings(max_examples=300)
@given(st.sampled_from(TEMPLATES), st.randoms(use_true_random=False))
def test_the_cache_never_changes_a_result(template, random):
    reader = Reader()
    first, *parts = template.split(b"@")
    constants = [random.choice([b"1", b"'a'"]) for _ in parts]
    for _ in range(12):
        text = first + b"".join(a + b for a, b in zip(constants, parts, strict=True))
        for dialect in (UTF8, random.choice(DIALECTS)):
            assert reader.read(text, dialect) == analyze(text, dialect)
        constants[random.randrange(len(parts))] = random.choice(CONSTANTS)


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_constant_is_mistaken_for_another(template):
    reader = Reader()
    for constant in CONSTANTS + CONSTANTS[::-1]:
        text = template.replace(b"@", constant)
        assert reader.read(text, UTF8) == analyze(text, UTF8)


def test_one_reader_gives_every_listed_statement_its_own_facts():
    reader = Reader()
    for case in STATEMENTS * 2:
        assert reader.read(case.sql.encode(), UTF8) == analyze(case.sql.encode(), UTF8)


def test_texts_that_differ_in_their_key_share_the_rest():
    reader = Reader()
    first, second = (
        reader.read(b"BEGIN /* pgguard key='%b' */; DELETE FROM t" % key, UTF8).statements
        for key in (b"a", b"b")
    )
    assert (first[0].key, second[0].key) == ("a", "b")
    assert first[1] is second[1]


def test_texts_that_differ_in_constants_are_parsed_once():
    reader = Reader()
    first = reader.read(b"UPDATE t SET a = a + -5, b = 'x', c = 1.5 WHERE id = 1;", UTF8)
    second = "UPDATE t SET a = a + -77, b = 'é''s', c = 20.25 WHERE id = 4242;"
    assert reader.read(second.encode(), UTF8) is first


@pytest.mark.parametrize("text", [b"SELECT '" + b"x" * 20_000 + b"'", b"END;" * 1_000])
def test_what_could_stall_the_loop_is_left_to_a_worker(text):
    assert Reader().read(text, UTF8) is None
    assert analyze(text, UTF8).problem is None


def test_depth_alone_never_makes_the_reader_disagree_with_the_worker():
    text = b"SELECT 1" + b"+1" * 1_000
    assert Reader().read(text, UTF8) in (None, analyze(text, UTF8))


def test_the_cache_stays_within_its_bytes():
    reader = Reader(cache_bytes=200_000)
    tracemalloc.start()
    try:
        for number in range(1_500):
            reader.read(b"SELECT f(1), '%s' FROM t%d, u" % (b"x" * 300, number), UTF8)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used < 300_000


def test_only_wide_bytes_and_backslashes_depend_on_the_dialect():
    assert not is_sensitive(b"SELECT 'a'")
    assert is_sensitive(b"SELECT '\\'")
    assert is_sensitive("SELECT 'é'".encode())
