import os
import pwd
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import pgguard
from pgguard.approvals import requests
from support import PGGUARD, run, wait_until
from support.console import Visitor


@pytest.fixture
def scratch():
    """A TMPDIR that any account can use."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        yield Path(folder)


@pytest.fixture
def ordinary_user():
    """The command, and the settings for `run`, that start pgguard as someone other than root."""
    if os.geteuid() != 0:
        return PGGUARD, {"env": {}}
    nobody = pwd.getpwnam("nobody")
    path = os.pathsep.join([str(Path(pgguard.__path__[0]).parent), *site_packages()])
    settings = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}
    settings["env"] = {"PYTHONPATH": path}
    # Root's own Python is often in its home, which nobody else can enter.
    for python in sys.executable, f"/usr/bin/python3.{sys.version_info.minor}":
        with suppress(OSError):
            if run(python, "-c", "import pgguard, psycopg", **settings).returncode == 0:
                return [python, *PGGUARD[1:]], settings
    pytest.skip("only root can read this installation")


def site_packages():
    return [folder for folder in sys.path if folder.endswith("site-packages")]


def living_processes():
    """Maps each process to its parent."""
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, *_ = file.read_text().rpartition(")")[2].split()
            if state != "Z":
                parents[int(file.parent.name)] = int(parent)
    return parents


def descendants(pid, parents):
    children = {child for child, parent in parents.items() if parent == pid}
    return children.union(*(descendants(child, parents) for child in children))


def test_an_ordinary_user_sees_each_harm_directly_and_none_through_the_proxy(
    scratch, ordinary_user
):
    command, settings = ordinary_user
    # The caller's own Postgres settings must not steer it.
    own = {"TMPDIR": str(scratch), "COLUMNS": "80", "PGOPTIONS": "-c search_path=elsewhere"}
    result = run(*command, "demo", **settings | {"env": os.environ | settings["env"] | own})
    assert result.returncode == 0, result.stderr

    assert re.findall(r"^\d\. .+?  +BAD: (.+?)  +OK: (.+?) *$", result.stdout, re.MULTILINE) == [
        ("100 of 500 lost", "no money lost"),
        ("1 session stuck", "no session stuck"),
        ("applied 2 times", "applied once"),
        ("100 of 500 lost", "no money lost"),
        ("2 totals lost", "all restored"),
        ("1,500 overcharged", "none overcharged"),
        ("table lost", "table restored"),
    ]
    assert re.search(r"totals 0, 0, 7 +\S totals 30, 12, 7", result.stdout)
    assert re.findall(r"balances (\d+ and \d+) +\S balances (\d+ and \d+)", result.stdout) == [
        ("400 and 0", "500 and 0"),
        ("550 and 50", "525 and 25"),
        ("400 and 0", "500 and 0"),
    ]
    rules = re.findall(r"pgguard\[(\w+)\]", result.stdout)
    assert rules[:3] == ["write_outside_transaction", "already_applied", "check_failed"]
    assert rules[3:] == ["approval_required", "preview", *["approval_required"] * 2]
    assert "denied Only the legacy plan" in result.stdout
    assert result.stdout.count("north 42") == 1
    assert result.stdout.count("next=fix") == 3
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert list(scratch.iterdir()) == []


def test_keep_serves_a_guarded_database_until_it_is_told_to_stop(scratch):
    """This one runs as the tests' own user, which in CI is root."""
    environment = os.environ | {"TMPDIR": str(scratch)}
    command = [*PGGUARD, "demo", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output and (line := demo.stdout.readline()):
                output += line
            guarded, direct = re.findall(r"postgresql://\S+", output)
            with psycopg.connect(guarded, autocommit=True) as agent:
                with pytest.raises(psycopg.Error, match="write_outside_transaction"):
                    agent.execute("DELETE FROM accounts")
                started = descendants(demo.pid, living_processes())
                assert agent.info.backend_pid in started
            oncall = Visitor(re.search(r"http://[\d.:]+", output)[0])
            password = re.search(r"password (\S+)", output)[1]
            page = oncall.sign_in("oncall", password, "bank")
            page = oncall.get(re.search(r"/requests/apr_\w+", page.text)[0])
            assert "Update 2,500 rows in public.subscriptions" in page.text
            assert "1100" in page.text
            assert "public.orders" in oncall.get("/changes").text
            with psycopg.connect(direct) as observer:
                assert observer.execute("SELECT sum(balance) FROM accounts").fetchone() == (500,)
            oncall_dsn = make_conninfo(direct, user="oncall", password=password)
            with psycopg.connect(oncall_dsn, autocommit=True) as desk:
                [request] = requests.search(desk, ["pending"], limit=1)
                requests.decide(desk, request.id, True)
                wait_until(lambda: requests.find(desk, request.id).status == "applied")
        finally:
            demo.send_signal(signal.SIGTERM)
    assert demo.returncode == 0
    assert list(scratch.iterdir()) == []
    wait_until(lambda: started.isdisjoint(living_processes()), "every process to end")
