"""A DSN means the same to the proxy, its probes, the console and every command."""

import os
import re

import pytest

from pgguard.wire import libpq
from support import ROOT, pgguard, wait_until

# Moves the place where Python's OpenSSL has the system's roots, and leaves psycopg's own alone.
SYSTEM = """
import _ssl, ssl
_ssl.get_default_verify_paths = lambda: ("SSL_CERT_FILE", {roots!r}, "SSL_CERT_DIR", "")
load = ssl.SSLContext.load_verify_locations
ssl.SSLContext.set_default_verify_paths = lambda context: load(context, {roots!r})
"""


@pytest.fixture
def system(certificates, tmp_path, monkeypatch):
    """The environment of a machine whose own roots include the tests' authority."""
    (tmp_path / "sitecustomize.py").write_text(SYSTEM.format(roots=str(certificates.ca)))
    for name in "SSL_CERT_FILE", "SSL_CERT_DIR":
        monkeypatch.delenv(name, raising=False)
    path = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path)}


def test_a_command_trusts_the_systems_roots_and_no_others(new_db, tls_postgres, system):
    db = new_db(tls_postgres)
    dsn = db.dsn_for("postgres", sslrootcert="system")
    assert "certificate verify failed" in pgguard("ledger", "install", "--dsn", dsn).stderr
    env = os.environ | system | {"PGSSLROOTCERT": "system"}
    assert pgguard("ledger", "install", "--dsn", db.admin_dsn, env=env).returncode == 0
    assert db.value("SELECT to_regnamespace('pgguard') IS NOT NULL")


def test_the_proxys_own_logins_trust_the_systems_roots(new_db, tls_postgres, system, guard):
    db = new_db(tls_postgres)
    db.install_ledger()
    flags = ["--probe-dsn", f"user=agent password={db.password} dbname={db.name}"]
    flags += ["--approvals-dsn", db.dsn_for("postgres", sslrootcert="system")]
    proxy = guard(db=db, upstream=f"{db.server.url}?sslrootcert=system", flags=flags, env=system)
    wait_until(lambda: proxy.metrics("pgguard_approvals_readable"))
    assert proxy.metric("pgguard_approvals_readable") == 1
    wait_until(lambda: '"primary"' in proxy.get("/status.json")[1], "the probe to log in")


def test_a_timeout_that_the_user_gives_holds(db, monkeypatch):
    def timeout(dsn):
        with libpq.connect(dsn) as connection:
            return {each.keyword: each.val for each in connection.pgconn.info}[b"connect_timeout"]

    assert (timeout(db.dsn), timeout(db.dsn_for(connect_timeout=45))) == (b"10", b"45")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "45")
    assert timeout(db.dsn) == b"45"


def test_nothing_but_the_demo_connects_another_way():
    direct = re.compile(r"(psycopg|Connection)\.connect\(")
    sources = {path.relative_to(ROOT / "pgguard"): path for path in ROOT.glob("pgguard/**/*.py")}
    found = [str(name) for name, path in sources.items() if direct.search(path.read_text())]
    assert [name for name in found if not name.startswith("demo/")] == ["wire/libpq.py"]
