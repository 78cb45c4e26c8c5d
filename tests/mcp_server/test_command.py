"""`pgguard mcp`: its flags, and the proxy that it runs for itself."""

import json
import subprocess

import psutil
import pytest
from click.testing import CliRunner
from mcp_server.hosts import python_host

from pgguard.cli.main import main
from support import pgguard, wait_until
from support.proxy import policy_toml

JOB = {"statements": ["INSERT INTO t VALUES (1)"], "key": "k"}


def children_of(parent, word):
    return [each for each in parent.children() if is_alive(each) and word in each.cmdline()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_with_no_policy_it_only_reads(db, tmp_path):
    db.install_ledger()
    passfile = tmp_path / "pgpass"
    passfile.touch(0o600)
    passfile.write_text(f"127.0.0.1:{db.port}:*:agent:{db.password}\n")
    dsn = f"postgresql://agent@127.0.0.1:{db.port}/{db.name}?options=-c%20app.x%3D7"
    elsewhere = f"host={tmp_path}"
    with python_host("--upstream", dsn, PGPASSFILE=str(passfile), PGGUARD_DSN=elsewhere) as call:
        assert call("query", sql="SELECT current_setting('app.x')")["rows"] == [["7"]]
        assert call("schema")["limits"]["allow"] == ["read"]
        assert call("commit", **JOB)["error"]["rule"] == "not_allowed"
        definitions = [each.model_dump(by_alias=True, exclude_none=True) for each in call.tools]
    assert db.ids() == []
    assert len(json.dumps(definitions)) < 6000
    writers = [each["name"] for each in definitions if not each["annotations"]["readOnlyHint"]]
    assert writers == ["commit", "withdraw"]


def test_a_cancelled_commit_keeps_nothing(db, guard):
    db.install_ledger()
    holder = db.connect(autocommit=False)
    holder.execute("LOCK t")
    with python_host("--dsn", guard().dsn) as call:
        pending = call.start("commit", **JOB)
        wait_until(db.blocked, "the job to start")
        pending.cancel()
        wait_until(lambda: not db.blocked(), "the job to stop")
        holder.close()
        assert call("status", key="k")["status"] == "not_found"
    assert db.ids() == []


def test_its_proxy_comes_back_if_killed_and_never_outlives_it(db, tmp_path):
    db.install_ledger()
    (policy := tmp_path / "policy.toml").write_text(policy_toml())
    with python_host("--upstream", db.dsn, "--policy", policy) as call:
        assert call("commit", **JOB)["outcome"] == "committed"
        [server] = children_of(psutil.Process(), str(policy))
        [first] = children_of(server, "serve")
        first.kill()
        assert call("commit", **JOB)["outcome"] == "already_applied"
        family = server.children(recursive=True)
        server.kill()
        wait_until(lambda: not any(map(is_alive, family)), "its proxy to end")
    assert db.ids() == [1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "either --dsn or --upstream"),
        (["--dsn", "host={folder}", "--upstream", "host={folder}"], "either --dsn or --upstream"),
        (["--dsn", "host={folder}", "--policy", "p.toml"], "--policy goes with --upstream"),
        (["--dsn", "postgres:/agent:hunter2@a"], "write it as"),
        (["--upstream", "host={folder} password=hunter2"], "name a TCP host"),
        (["--upstream", "host={folder} sslcert=c.pem"], "cannot pass on sslcert"),
    ],
)
def test_bad_flags_are_named(tmp_path, flags, words):
    result = CliRunner().invoke(main, ["mcp", *[each.format(folder=tmp_path) for each in flags]])
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert "hunter2" not in result.stderr


def test_a_policy_that_would_guard_nothing_stops_it(db, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(policy_toml(mode="observe"))
    result = pgguard("mcp", "--upstream", db.dsn, "--policy", policy, stdin=subprocess.DEVNULL)
    assert (result.returncode, result.stdout) == (2, "")
    assert "no enforcing profile for the role agent" in result.stderr
