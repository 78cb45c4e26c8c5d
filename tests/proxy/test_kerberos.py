"""A Kerberos login, with a real KDC on loopback."""

import os
import signal
from contextlib import ExitStack

import pytest

from pgguard.demo.postgres import free_port
from pgguard.demo.processes import Child, Folder
from support import program, psql, run, wait_until

CONFIG = """
[libdefaults]
default_realm = PGGUARD.TEST
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
rdns = false

[realms]
PGGUARD.TEST = {{
    kdc = 127.0.0.1:{port}
    kdc_listen = 127.0.0.1:{port}
    kdc_tcp_listen = 127.0.0.1:{port}
    database_name = {folder}/principals
    key_stash_file = {folder}/stash
}}

[domain_realm]
localhost = PGGUARD.TEST
"""


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def realm(cleanup, monkeypatch):
    """Gives `agent` a ticket, and returns the keytab of postgres/localhost."""
    folder = Folder()
    cleanup.callback(folder.remove)
    here = folder.path
    here.chmod(0o711)
    (here / "krb5.conf").write_text(CONFIG.format(port=free_port(), folder=here))
    for name in "KRB5_CONFIG", "KRB5_KDC_PROFILE":
        monkeypatch.setenv(name, str(here / "krb5.conf"))
    monkeypatch.setenv("KRB5CCNAME", str(here / "tickets"))
    monkeypatch.setenv("KRB5RCACHETYPE", "none")
    run(program("kdb5_util"), "create", "-s", "-P", os.urandom(8).hex(), check=True)
    keytab = here / "keytab"
    for name in "agent", "postgres/localhost":
        for command in ["addprinc", "-randkey"], ["ktadd", "-k", keytab]:
            run(program("kadmin.local"), "-p", "admin", *command, name, check=True)
    keytab.chmod(0o644)
    kdc = Child([program("krb5kdc"), "-n"], here / "log", signal.SIGKILL)
    cleanup.callback(kdc.kill)
    wait_until(lambda: not run(program("kinit"), "-kt", keytab, "agent").returncode, "a ticket")
    return keytab


def test_kerberos_logs_in_with_tls_on_either_side(
    realm, new_postgres, new_db, guard, certificates, either
):
    server = new_postgres(
        hba=["host all agent,other 127.0.0.1/32 gss include_realm=0"],
        settings={"krb_server_keyfile": realm},
        tls=(certificates.cert, certificates.key),
    )
    server.create_role("other")
    db = new_db(server)
    how = "SELECT current_user, principal FROM pg_stat_gssapi WHERE pid = pg_backend_pid()"
    for mode in "disable", "require":
        proxy = guard(db=db, upstream=f"{server.url}?sslmode={mode}", flags=either)
        dsn = f"host=localhost hostaddr=127.0.0.1 port={proxy.port} dbname={db.name}"
        for client_mode in "disable", "require":
            result = psql(f"{dsn} user=agent sslmode={client_mode}", "-c", how)
            assert result.stdout == "agent|agent@PGGUARD.TEST\n", result.stderr
        assert "GSSAPI authentication failed" in psql(f"{dsn} user=other", "-c", how).stderr
