import contextlib

import pytest

from pgguard.sql.analysis import analyze
from pgguard.sql.encodings import CODECS, codec
from pgguard.sql.facts import Dialect, Kind, Name

OLD_STRINGS = Dialect(standard_strings=False)


def test_half_of_a_character_is_not_a_backslash():
    first = "SELECT E'表;';".encode("cp932")
    assert b"\\" in first
    text = first + "DELETE FROM 表 -- '".encode("cp932")
    script = analyze(text, Dialect("SJIS"))
    assert [each.kind for each in script.statements] == [Kind.READ, Kind.WRITE]
    assert script.statements[1].targets == (Name("", "表"),)
    assert script.ends == (len(first), len(text))


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII", "EUC_JP", "MULE_INTERNAL", "NEW"])
def test_undecodable_text_is_a_problem_that_names_the_encoding(encoding):
    assert encoding in analyze(b"SELECT '\xe9'", Dialect(encoding)).problem.detail
    assert analyze(b"SELECT 'e'", Dialect(encoding)).problem is None


@pytest.mark.parametrize("sql", [rb"SELECT 'a\', '; DELETE FROM t; --'", rb"SELECT N'\n'"])
def test_a_backslash_in_an_old_style_string_is_a_problem(sql):
    assert analyze(sql, Dialect()).problem is None
    assert "standard_conforming_strings" in analyze(sql, OLD_STRINGS).problem.detail


def test_other_backslashes_read_the_same_with_old_style_strings():
    sql = rb"""SELECT E'\'', $$\$$, 'a' AS "\" -- \ """
    assert analyze(sql, OLD_STRINGS) == analyze(sql, Dialect())


def characters(encoding):
    """Each sequence of one or two bytes, not ASCII, that the codec takes for one character."""
    for first in range(128, 256):
        for raw in (bytes([first]), *(bytes([first, second]) for second in range(1, 256))):
            with contextlib.suppress(UnicodeDecodeError):
                if len(character := raw.decode(codec(encoding))) == 1:
                    yield raw, character


def test_each_codec_splits_text_into_characters_as_the_server_does(db):
    db.execute(
        """
        CREATE FUNCTION decoded(raw bytea, encoding name) RETURNS text LANGUAGE plpgsql AS $$
        BEGIN RETURN convert_from(raw || 'x', encoding);
        EXCEPTION WHEN data_exception THEN RETURN NULL; END $$
        """
    )
    for encoding in CODECS:
        ours = dict(characters(encoding))
        assert not any(character.isascii() or b";" in raw for raw, character in ours.items())
        if encoding == "SQL_ASCII":
            continue
        # A character that the server rejects is safe: then nothing runs.
        risky = [raw for raw in ours if len(raw) == 1 or raw[1] in b"\\'\"\xa1\xc0"]
        theirs = db.column("SELECT decoded(r, %s) FROM unnest(%s::bytea[]) r", [encoding, risky])
        accepted = [text for text in theirs if text is not None]
        assert accepted, encoding
        assert [text for text in accepted if len(text) != 2 or text.isascii()] == [], encoding


@pytest.mark.parametrize("encoding", ["BIG5", "EUC_CN", "EUC_JP", "EUC_KR", "GBK", "SJIS", "UHC"])
def test_every_character_that_the_server_reads_can_be_read_and_written(db, encoding):
    db.execute(
        """
        CREATE FUNCTION round_trip(point int, encoding name) RETURNS bytea LANGUAGE plpgsql AS $$
        DECLARE raw bytea;
        BEGIN raw := convert_to(chr(point), encoding);
        PERFORM convert_from(raw, encoding); RETURN raw;
        EXCEPTION WHEN data_exception THEN RETURN NULL; END $$
        """
    )
    # The symbols, and a sample of the rest.
    points = "generate_series(128, 65533) p WHERE p BETWEEN 8192 AND 13311 OR p %% 7 = 0"
    query = f"SELECT round_trip(p, %s) FROM {points} AND p NOT BETWEEN 55296 AND 57343"
    written = [raw for raw in db.column(query, [encoding]) if raw]
    assert len(written) > 1_000
    text = b"".join(written).decode(codec(encoding))
    assert len(text) == len(written)
    assert text.encode(codec(encoding)).decode(codec(encoding)) == text
