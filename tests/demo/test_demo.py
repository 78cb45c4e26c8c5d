import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from support import PGGUARD, pgguard


@pytest.fixture
def scratch():
    """A TMPDIR that Postgres's account can enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def test_the_demo_shows_each_harm_directly_and_none_through_the_proxy(scratch):
    # The caller's own Postgres settings must not steer it.
    settings = {"TMPDIR": str(scratch), "COLUMNS": "120", "PGOPTIONS": "-c search_path=elsewhere"}
    result = pgguard("demo", env=os.environ | settings)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^ ?\d\. .+?  +(BAD .+?)  +(OK .+?) *$", result.stdout, re.MULTILINE) == [
        ("BAD balances 400 and 0: 100 lost", "OK balances 500 and 0: nothing lost"),
        ("BAD 1 session stuck", "OK no session stuck"),
        ("BAD balances 550 and 50: 4 credits", "OK balances 525 and 25: 2 credits"),
        ("BAD balances 400 and 0: 100 lost", "OK balances 500 and 0: nothing lost"),
    ]
    rules = re.findall(r"pgguard\[(\w+)\]", result.stdout)
    assert rules == ["write_outside_transaction", "already_applied", "check_failed"]
    assert result.stdout.count("north 42") == 1
    assert list(scratch.iterdir()) == []


def test_keep_serves_a_guarded_database_until_it_is_told_to_stop(scratch):
    environment = os.environ | {"TMPDIR": str(scratch)}
    command = [*PGGUARD, "demo", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output and (line := demo.stdout.readline()):
                output += line
            guarded, direct = re.findall(r"postgresql://\S+", output)
            with psycopg.connect(guarded, autocommit=True) as agent:
                assert agent.execute("SELECT sum(balance) FROM accounts").fetchone() == (500,)
                with pytest.raises(psycopg.Error, match="write_outside_transaction"):
                    agent.execute("DELETE FROM accounts")
        finally:
            demo.send_signal(signal.SIGTERM)
    assert demo.returncode == 0
    assert list(scratch.iterdir()) == []
    for dsn in (guarded, direct):
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(dsn)
