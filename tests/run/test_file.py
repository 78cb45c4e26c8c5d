import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from pgguard.run.file import read_unit
from support import incident


@pytest.fixture
def unit(tmp_path):
    def read(content, key=None):
        (tmp_path / "job.sql").write_bytes(content)
        with (tmp_path / "job.sql").open("rb") as file:
            return read_unit(file, key)

    return read


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no statement"),
        (b"\n-- to do\n;", "no statement"),
        (b"BEGIN; COMMIT;", "no statement"),
        (b"DELETE FROM t; COMMIT; DELETE FROM t", "its COMMIT would"),
        (b"BEGIN; DELETE FROM t;", "its BEGIN would"),
        (b"BEGIN; DELETE FROM t; ROLLBACK;", "its BEGIN would"),
        (b"BEGIN; DELETE FROM t; COMMIT AND CHAIN", "its BEGIN would"),
        (b"BEGIN; DELETE FROM t; END; BEGIN; DELETE FROM t; END", "would open or end"),
        (b"DELETE FROM t; PREPARE TRANSACTION 'x'", "would open or end"),
        (b"DELETE FROM t;\n\\set x 1\n", "line 2: \\set is a psql command"),
        (b"COPY t FROM STDIN", "COPY FROM STDIN"),
        (b"COPY t FROM stdin;\n1\n\\.\n", "COPY FROM STDIN"),
        (b"COPY t TO STDOUT", "COPY TO STDOUT"),
        (b"DELETE FROM t; VACUUM t", "VACUUM t cannot run inside a transaction"),
        (b"CREATE INDEX CONCURRENTLY ON t (id)", "cannot run inside a transaction"),
        (b"\n\nDELETE FORM t", "line 3: syntax error"),
        ("DELETE\N{NO-BREAK SPACE}FROM t".encode(), "no-break space"),
        (b"PGDMP\x01\x0e\x00\xff", "pg_restore --file"),
        (b"DELETE FROM t\0", "zero byte"),
        ("DELETE FROM t".encode("utf-16"), "save it as UTF-8"),
        (b"/* pgguard key= */ DELETE FROM t", "malformed"),
        (b"/* pgguard key='a' */ SELECT 1; SET LOCAL pgguard.key = 'b'", "two different keys"),
        pytest.param(b" " * 17_000_000, "larger than", id="huge"),
    ],
)
def test_a_file_that_cannot_be_one_transaction_is_bad_usage(tmp_path, content, cause):
    (tmp_path / "job.sql").write_bytes(content)
    result = CliRunner().invoke(main, ["run", "--dsn", f"host={tmp_path}", f"{tmp_path}/job.sql"])
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("key", ["", " ", "a\nb", "k" * 201, "\udcff"])
def test_an_unusable_key_is_bad_usage(tmp_path, key):
    arguments = ["run", "--dsn", f"host={tmp_path}", "--key", key, str(incident(3))]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert "the key " in result.stderr


def test_an_outer_transaction_gives_its_modes_and_key(unit):
    content = b"BEGIN ISOLATION LEVEL SERIALIZABLE /* pgguard key='k' */;\nDELETE FROM t;\nCOMMIT;"
    found = unit(content)
    assert found.job.begin.startswith(
        "BEGIN ISOLATION LEVEL SERIALIZABLE -- pgguard key='k' digest="
    )
    (part,) = found.parts
    assert part.sql.strip() == "DELETE FROM t;"
    assert part.line_at(part.sql.index("DELETE") + 1) == 2
