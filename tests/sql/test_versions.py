import psycopg
import pytest
from pglast import keywords

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect, Name
from pgguard.sql.reader import Reader
from pgguard.sql.versions import KEYWORDS_SINCE, major_version

OLD = Dialect(version=14)


@pytest.mark.parametrize(
    ("reported", "version"),
    [(b"15.4 (Debian 15.4-1)", 15), (b"17beta1", 17), (b"9.6.1", 14), (b"25.0", 18), (b"x", 18)],
)
def test_a_server_counts_as_the_nearest_supported_version(reported, version):
    assert major_version(reported) == version


def test_every_keyword_that_the_server_lacks_is_known(db):
    parsers = keywords.RESERVED_KEYWORDS | keywords.COL_NAME_KEYWORDS
    parsers |= keywords.TYPE_FUNC_NAME_KEYWORDS
    servers = db.column("SELECT word FROM pg_get_keywords() WHERE catcode <> 'U'")
    later = {word.decode() for word, since in KEYWORDS_SINCE.items() if since > db.server.version}
    assert parsers - set(servers) == later


def test_a_later_keyword_is_a_name_and_the_pieces_stay_in_place():
    pieces = [
        "CREATE TABLE System_User (system_user json);",
        "/* json */ SELECT 'é json', \"a\"json FROM t WHERE u&json_value = 1;",
        " SELECT '1'::json;",
        "DELETE FROM system_user WHERE system_user = 'x'",
    ]
    text = "".join(pieces).encode()
    script = analyze(text, OLD)
    ends = script.ends
    assert [text[a:b].decode() for a, b in zip((0, *ends), ends, strict=False)] == pieces
    assert script.statements[0].targets == (Name("", "system_user"),)
    assert not script.statements[3].missing_where
    assert analyze(text, Dialect()).problem is not None


@pytest.mark.parametrize("padding", [0, 70_000])
@pytest.mark.parametrize("stray", ["json", '"b"', "b"])
def test_an_error_keeps_its_position(stray, padding):
    sql = f"SELECT {' ' * padding}'é'::json, system_user a {stray}"
    assert analyze(sql.encode(), OLD).problem.position == sql.rindex(stray) + 1


def test_postgres_16_has_only_some_of_the_json_syntax():
    text = b"SELECT '1' IS JSON, json_array(1 RETURNING json), json(a), json_value(1, 2, 3)"
    (statement,) = analyze(text, Dialect(version=16)).statements
    assert statement.may_write
    assert Name("", "json") in statement.functions


def test_the_cache_keeps_versions_apart():
    reader = Reader()
    for text in (b"SELECT uuidv7(), 1", b"SELECT uuidv7(), 2", "SELECT uuidv7() é".encode()) * 2:
        assert reader.read(text, Dialect()).statements[0].plain
        assert not reader.read(text, OLD).statements[0].plain


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 LIMIT 1, 2",
        "CREATE ROLE r UNENCRYPTED PASSWORD 'a'",
        "DROP OPERATOR + (int)",
        "CREATE POLICY p ON t AS lax",
        r"SELECT 'é', E'a\u12'",
        r"SELECT U&'\12'",
        "SELECT FROM FROM",
    ],
)
def test_a_syntax_error_has_the_hint_of_postgres(db, sql):
    with pytest.raises(psycopg.Error) as raised:
        db.execute(sql)
    said = raised.value.diag
    detail = analyze(sql.encode(), Dialect()).problem.detail
    assert detail == ". ".join(filter(None, (said.message_primary, said.message_hint)))
