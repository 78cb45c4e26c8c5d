"""`pgguard run` with a file that needs approval."""

import json
import signal
import subprocess

import pytest

from support import PGGUARD, wait_until


@pytest.fixture
def start(db, desk, guard, tmp_path):
    (tmp_path / "job.sql").write_text("UPDATE items SET n = n + 1 WHERE id <= 15;\n")
    dsn = guard(approve_above_rows=10).dsn

    def start_run(*flags):
        command = [*PGGUARD, "run", "--dsn", dsn, *flags, tmp_path / "job.sql"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        db.cleanup.callback(process.kill)
        return process

    return start_run


def finish(process):
    report = json.loads(process.communicate(timeout=100)[0])
    return process.returncode, report


def test_it_exits_5_or_waits_and_then_commits_once(db, desk, start):
    status, report = finish(start())
    assert (status, report["outcome"]) == (5, "rolled_back")
    waiting = start("--wait")
    assert report["approval"].encode() in waiting.stderr.readline()
    wait_until(lambda: db.sessions() == [], "it to hold no connection")
    desk.approve(report["approval"])
    status, receipt = finish(waiting)
    assert (status, receipt["outcome"], receipt["approval"]) == (0, "committed", report["approval"])
    assert "error" not in receipt
    assert finish(start())[1]["outcome"] == "already_applied"
    assert desk.total() == 15


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("denied", 3, "Not today"), ("expired", 3, "expired"), ("signal", 5, "still waiting")],
)
def test_a_wait_can_end_with_nothing_kept(db, desk, start, ending, status, words):
    waiting = start("--wait")
    waiting.stderr.readline()
    if ending == "denied":
        desk.deny(desk.all()[0].id, "Not today")
    elif ending == "expired":
        db.execute("UPDATE pgguard.approval_requests SET expires_at = now()")
    else:
        waiting.send_signal(signal.SIGTERM)
    code, report = finish(waiting)
    assert (code, desk.total(), len(desk.all())) == (status, 0, 1)
    assert words in str(report)
