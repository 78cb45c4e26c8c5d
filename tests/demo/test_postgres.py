import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from pgguard.demo.postgres import Postgres
from pgguard.demo.processes import LaunchError
from support import wait_until
from support.wire import Q, dial


def test_roles_need_their_password(db):
    assert db.connect().execute("SELECT current_user").fetchone() == ("agent",)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        db.connect(password="wrong")


def test_tls_is_verified_against_the_given_certificate(new_db, tls_postgres, certificates):
    connection = new_db(tls_postgres).connect(sslmode="verify-full", sslrootcert=certificates.ca)
    assert connection.pgconn.ssl_in_use


def test_a_crash_keeps_committed_work_and_closing_leaves_nothing(new_postgres, new_db):
    server = new_postgres(settings={"work_mem": "5MB"})
    db = new_db(server)
    db.execute("INSERT INTO t VALUES (1)")
    db.connect(autocommit=False).execute("INSERT INTO t VALUES (2)")
    server.crash()
    server.start()
    assert db.ids() == [1]
    assert db.value("SHOW work_mem") == "5MB"
    server.close()
    assert not server.folder.exists()
    with pytest.raises(psycopg.OperationalError, match="refused"):
        db.connect()


def test_a_killed_owner_leaves_no_server_or_folder():
    script = (
        "from pgguard.demo.postgres import Postgres; server = Postgres();"
        "print(server.folder, server.dsn('postgres', 'postgres'), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", script], **pipes) as owner:
        folder, dsn = owner.stdout.readline().split()
        psycopg.connect(dsn).close()
        owner.send_signal(signal.SIGKILL)
    wait_until(lambda: not Path(folder).exists(), "the folder to go")
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(dsn)


def test_a_wrong_binaries_setting_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PGGUARD_PG_BIN", str(tmp_path))
    with pytest.raises(LaunchError, match=f"PGGUARD_PG_BIN is {tmp_path}, which has no initdb"):
        Postgres()


def test_a_synchronous_standby_holds_up_commits_and_takes_over(new_postgres, new_db, new_standby):
    db = new_db(new_postgres())
    standby = new_standby(db.server, synchronous=True)
    replica = standby.copy_of(db)
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        replica.connect().execute("INSERT INTO t VALUES (0)")
    standby.stop()
    client = dial(db)
    client.send(Q("INSERT INTO t VALUES (1)"))
    wait_until(lambda: db.rows("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    standby.start()
    client.read().ok()
    db.server.crash()
    standby.promote()
    replica.connect().execute("INSERT INTO t VALUES (2)")
    assert replica.ids() == [1, 2]
