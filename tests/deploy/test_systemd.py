"""The unit's commands and environment, with the test in systemd's place."""

import os
import re
import select
import shlex
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from string import Template

import psycopg
import pytest

from support import PGGUARD, ROOT, program, run, wait_until
from support.proxy import policy_toml

UNITS = ROOT / "deploy/systemd"
SERVICE = (UNITS / "pgguard.service").read_text().replace("/opt/pgguard/bin/pgguard", "@PGGUARD@")


def commands(key):
    text = SERVICE.replace("@PGGUARD@", shlex.join(PGGUARD))
    return re.findall(rf"^{key}=(.*)", text, re.MULTILINE)


@pytest.fixture
def environment(db, tmp_path):
    text = re.sub(
        "/etc/pgguard|/var/log/pgguard", str(tmp_path), (UNITS / "pgguard.env").read_text()
    )
    text = text.replace(":5432", f":{db.port}").replace(":9433", ":0")
    (tmp_path / "policy.toml").write_text(policy_toml())
    return {**os.environ, **dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def activate(serve, environment, listener):
    (command,) = commands("ExecStart")
    script = f"LISTEN_PID=$$ LISTEN_FDS=1 exec {command} 3<&{listener.fileno()}"
    return lambda: serve("bash", "-c", script, env=environment, pass_fds=[listener.fileno()])


def test_systemd_accepts_the_units(tmp_path):
    (tmp_path / "pgguard.service").write_text(SERVICE.replace("@PGGUARD@", PGGUARD[0]))
    (tmp_path / "pgguard.socket").write_text((UNITS / "pgguard.socket").read_text())
    verified = run(program("systemd-analyze"), "verify", *tmp_path.glob("pgguard.*"))
    assert verified.returncode == 0, verified.stderr
    assert "pgguard." not in verified.stderr


def test_a_client_that_arrives_during_a_restart_is_served(db, activate, listener, tmp_path):
    port = listener.getsockname()[1]
    first = activate()
    db.connect(port=port).execute("BEGIN; INSERT INTO t VALUES (1); COMMIT")
    assert first.child.stop(signal.SIGTERM) == 0

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(db.connect, port=port, connect_timeout=60)
        wait_until(lambda: select.select([listener], [], [], 0)[0], "the client to queue")
        activate()
        waiting.result().execute("BEGIN; INSERT INTO t VALUES (2); COMMIT")
    assert db.ids() == [1, 2]
    audit = tmp_path / "audit.jsonl"
    wait_until(lambda: audit.read_text().count("INSERT INTO t") == 2, "both audit lines")


def test_a_reload_takes_a_good_policy_and_fails_on_a_bad_one(db, activate, environment, tmp_path):
    proxy = activate()
    variables = {**environment, "MAINPID": proxy.child.process.pid}

    def reload(policy):
        (tmp_path / "policy.toml").write_text(policy)
        lines = (Template(line).substitute(variables) for line in commands("ExecReload"))
        return all(run(*shlex.split(line), env=environment).returncode == 0 for line in lines)

    assert not reload(policy_toml(alow=["read"]))
    assert reload(policy_toml(allow=["read"]))
    wait_until(lambda: proxy.log.read_text().count("policy_loaded") == 2, "the reload")
    with pytest.raises(psycopg.Error, match="not_allowed"):
        db.connect(port=proxy.port).execute("BEGIN; INSERT INTO t VALUES (1); COMMIT")
