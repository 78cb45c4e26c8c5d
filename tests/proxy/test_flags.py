"""The flags of `pgguard serve`, their environment variables, and their errors."""

import os
import re
import socket

import pytest
from click.testing import CliRunner

from pgguard.cli.serve import command
from support import ROOT, pgguard

UPSTREAM = "postgresql://127.0.0.1:1"
# A value that is not the default for each flag; None for a switch.
VALUES = {
    "--upstream": "postgresql://127.0.0.1:2",
    "--probe-dsn": "user=watcher",
    "--listen": "[::1]:1",
    "--metrics": "localhost:2",
    "--policy": "policy.toml",
    "--passfile": "pgpass",
    "--audit-log": "-",
    "--audit-key": str(ROOT / "pgguard/__main__.py"),
    "--audit-required": None,
    "--console-url": "https://console.test",
    "--webhook": "https://hooks.test/x",
    "--webhook-key": str(ROOT / "pgguard/__main__.py"),
    "--approvals-dsn": "postgresql://watcher@127.0.0.1:1/shop",
    "--tls-cert": "cert.pem",
    "--tls-key": "key.pem",
    "--allow-plaintext-clients": None,
    "--allow-passwordless-clients": None,
    "--max-sessions": "7",
    "--login-timeout": "1.5",
    "--drain-delay": "2",
    "--drain-grace": "3",
    "--reuse-port": None,
    "--log-level": "error",
    "--log-format": "text",
}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for flag in VALUES:
        monkeypatch.delenv(variable(flag), raising=False)
    monkeypatch.setenv("PGGUARD_UPSTREAM", UPSTREAM)
    monkeypatch.setenv("HOME", str(tmp_path))


def variable(flag):
    return "PGGUARD_" + flag[2:].upper().replace("-", "_")


def parsed(*arguments):
    context = command.make_context("serve", list(arguments))
    return {name: str(value) for name, value in context.params.items()}


@pytest.mark.parametrize("flag", [option.opts[0] for option in command.params])
def test_each_flag_is_an_environment_variable_and_is_documented(monkeypatch, flag):
    value = VALUES[flag]
    defaults, by_flag = parsed(), parsed(*filter(None, (flag, value)))
    monkeypatch.setenv(variable(flag), value or "true")
    assert parsed() == by_flag != defaults
    if value is None:
        monkeypatch.setenv(variable(flag), "false")
        assert parsed() == defaults
    assert re.search(f"`{flag}.*`{variable(flag)}`", (ROOT / "docs" / "serve.md").read_text())


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("PGGUARD_MAX_SESSIONS", "1")
    assert parsed("--max-sessions", "2")["max_sessions"] == "2"


@pytest.mark.parametrize(
    ("flag", "value", "complaint"),
    [
        ("--upstream", "127.0.0.1:5432", "postgresql://HOST:PORT"),
        ("--upstream", "postgresql://agent:secret@127.0.0.1", "leave out the user"),
        ("--upstream", "postgresql://agent:secret", "port from 1 to 65535"),
        ("--upstream", "postgresql://127.0.0.1/shop", "leave out the user"),
        ("--upstream", "postgresql://127.0.0.1?password=secret", "unknown option 'password'"),
        ("--upstream", "postgresql://127.0.0.1:0", "port from 1 to 65535"),
        ("--upstream", "postgresql://127.0.0.1:65536", "port from 1 to 65535"),
        ("--upstream", "postgresql://a,,b", "needs a host"),
        ("--upstream", "postgresql://?host=a,b,c&port=1,2", "one for each host"),
        ("--upstream", "postgresql://" + ",".join(f"h{n}" for n in range(33)), "at most 32"),
        ("--upstream", "postgresql://[secret", "postgresql://HOST:PORT"),
        ("--upstream", f"{UPSTREAM}?sslmod=secret", "unknown option 'sslmod'"),
        ("--upstream", f"{UPSTREAM}?sslcert=me.pem", "unknown option 'sslcert'"),
        ("--upstream", f"{UPSTREAM}?target_session_attrs=master", "must be one of any, read-"),
        ("--upstream", f"{UPSTREAM}?connect_timeout=5s", "whole number"),
        ("--probe-dsn", "password=secret", "needs a user"),
        ("--probe-dsn", "user=a host=b password=secret", "takes only user"),
        ("--probe-dsn", "secret", "user=NAME"),
        ("--upstream", "postgresql://a..b", "host name"),
        ("--upstream", f"{UPSTREAM}?sslmode=on", "sslmode must be one of"),
        ("--upstream", f"{UPSTREAM}?sslmode=verify-full", "root.crt"),
        ("--upstream", f"{UPSTREAM}?sslrootcert=missing.pem", "missing.pem"),
        ("--upstream", f"{UPSTREAM}?sslrootcert=system&sslmode=require", "needs sslmode=verify"),
        ("--listen", "6433", "HOST:PORT"),
        ("--listen", "127.0.0.1:70000", "HOST:PORT"),
        ("--metrics", "a..b:1", "host name"),
        ("--max-sessions", "0", "range"),
        ("--login-timeout", "0", "range"),
        ("--login-timeout", "nan", "not a number"),
        ("--drain-grace", "-1", "range"),
        ("--drain-delay", "5s", "not a valid"),
        ("--log-level", "loud", "not one of"),
        ("--audit-key", "missing.key", "cannot read missing.key"),
        ("--audit-key", "/dev/null", "must hold 16 to 4096 bytes"),
        ("--audit-key", VALUES["--audit-key"], "needs --audit-log"),
        ("--console-url", "javascript:alert(1)", "https://HOST"),
        ("--console-url", "https://me:secret@console.test", "leave out any login"),
        ("--tls-cert", "cert.pem", "go together"),
    ],
)
def test_a_bad_value_is_explained_and_no_password_is_echoed(monkeypatch, flag, value, complaint):
    # A value that got through must not start a proxy for a server that is not the test's.
    monkeypatch.setattr("pgguard.cli.serve.Proxy", lambda _: pytest.fail("it was accepted"))
    result = CliRunner().invoke(command, [flag, value])
    assert result.exit_code == 2
    assert flag in result.stderr
    assert complaint in result.stderr
    assert "secret" not in result.output


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--listen {taken}", "cannot listen on {taken}"),
        ("--metrics {taken}", "cannot serve metrics on {taken}"),
        ("--policy {missing}", "{missing}: cannot be read"),
        ("--audit-log {missing}", "cannot open the audit log {missing}"),
        ("--tls-cert {missing} --tls-key {missing}", "cannot load the certificate {missing}"),
    ],
)
def test_what_cannot_be_opened_stops_the_start_with_one_line(postgres, tmp_path, flags, complaint):
    env = {"PGGUARD_UPSTREAM": postgres.url}
    env |= dict.fromkeys(("PGGUARD_LISTEN", "PGGUARD_METRICS"), "127.0.0.1:0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        names = {"taken": f"127.0.0.1:{taken.getsockname()[1]}", "missing": tmp_path / "no" / "x"}
        result = pgguard("serve", *flags.format(**names).split(), env=os.environ | env)
    assert result.returncode == 2
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert complaint.format(**names) in line
