"""libpq's password file, as `--passfile` reads it."""

import signal

import psycopg
import pytest
from structlog.testing import capture_logs

from pgguard.proxy.passfile import Passfile
from pgguard.proxy.settings import SettingError
from support import wait_until


@pytest.fixture
def write(tmp_path):
    def write(content, mode=0o600):
        path = tmp_path / "pgpass"
        path.write_bytes(content)
        path.chmod(mode)
        return path

    return write


def test_the_first_line_that_matches_applies(write):
    lines = b"# note\n\ndb:5432:shop:bot:one\n\\:\\:1:*:*:bot:two\nlocalhost:*:*:bot:three\n"
    passfile = Passfile(write(lines + b"*:*:\\*:bot:four\n*:*:*:bot:five"))
    assert passfile.password("db", 5432, "shop", "bot") == b"one"
    assert passfile.password("::1", 5432, "shop", "bot") == b"two"
    assert passfile.password("/run/postgresql", 5432, "shop", "bot") == b"three"
    assert passfile.password("db", 5432, "*", "bot") == b"four"
    assert passfile.password("db", 5433, "shop", "bot") == b"five"
    assert passfile.password("db", 5432, "shop", "Bot") is None


@pytest.mark.parametrize("spelled", [rb"a\:b\\c", b"tail\\", b" # spaced ", "pé*".encode(), rb"\a"])
def test_a_password_reads_as_libpq_reads_it(db, write, spelled):
    path = write(b"*:*:*:*:" + spelled + b"\r\n")
    password = Passfile(path).password(db.host, db.port, db.name, "x").decode()
    role = db.create_role()
    db.execute(psycopg.sql.SQL(f"ALTER ROLE {role} PASSWORD {{}}").format(password))
    with psycopg.connect(host=db.host, port=db.port, dbname=db.name, user=role, passfile=path) as c:
        assert c.info.password == password


def test_a_file_from_windows_is_read_with_a_warning(write):
    with capture_logs() as events:
        passfile = Passfile(write(b"\xef\xbb\xbfdb:1:shop:bot:secret\r\n"))
    assert passfile.password("db", 1, "shop", "bot") == b"secret"
    assert "byte order mark" in events[0]["cause"]
    assert "CRLF" in events[1]["cause"]


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b"db:1:shop:bot:secret", 0o644, "permissions 0644"),
        (b"db:1:shop:bot:secret", 0o660, "permissions 0660"),
        (b"\nbot:secret", 0o600, "line 2: it has 2 of the 5 fields"),
        (b"db:1:shop:bot:sec:ret", 0o600, "write a colon"),
        (b"bot:secret:db:1:shop", 0o600, "the port is neither"),
        (b"db:1: shop:bot:secret", 0o600, "the database begins or ends in white space"),
        (b"db:1::bot:secret", 0o600, "the database is empty"),
        (b":1:shop:bot:secret", 0o600, "the hostname is empty"),
        ("db:1:shop:bot:secret".encode("utf-16"), 0o600, "UTF-16"),
    ],
)
def test_a_bad_file_names_its_cause_and_quotes_nothing(write, content, mode, cause):
    with pytest.raises(SettingError, match=cause) as raised:
        Passfile(write(content, mode))
    assert "secret" not in str(raised.value)


def test_sighup_reads_it_again(guard, write):
    proxy = guard(flags=["--passfile", write(b"*:*:*:bot:secret")])
    write(b"secret")
    proxy.signal(signal.SIGHUP)
    wait_until(lambda: proxy.events("reload_failed"), "the reload")
    assert "line 1" in proxy.events("reload_failed")[0]["message"]
    assert "secret" not in proxy.log()
