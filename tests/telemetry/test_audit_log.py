import errno
import fcntl
import json
import os
import re
import resource
import signal
import stat

import psycopg
import pytest
from structlog.testing import capture_logs

from pgguard.telemetry.audit import AuditLog
from support import ROOT, pgguard, wait_until
from support.wire import dial


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def audited(guard, path):
    return lambda: guard(flags=["--audit-log", path])


@pytest.fixture
def pipe(path):
    """Makes the audit log a small pipe, and gives its reading end, which nobody is reading."""
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(reader.fileno(), True)
        yield reader


def insert(agent, *ids):
    for number in ids:
        agent.execute(f"BEGIN; INSERT INTO t VALUES ({number}); COMMIT")


def lines(path, count):
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count, "audit lines")
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_attempt_is_one_line_in_a_private_file_as_the_reference_describes(db, audited, path):
    proxy = audited()
    agent = proxy.connect(application_name="teller")
    insert(agent, 41)
    for sql in ("DELETE FROM t WHERE id = 41", "SELECT 1 / 0"):
        with pytest.raises(psycopg.DatabaseError):
            agent.execute(sql)

    committed, refused, failed = lines(path, 3)
    assert (committed["result"], committed["receipt"]["outcome"]) == ("succeeded", "committed")
    assert (refused["result"], refused["rule"]) == ("refused", "write_outside_transaction")
    assert (failed["result"], failed["sqlstate"], failed["receipt"]) == ("failed", "22012", None)
    assert committed["session"] == agent.info.parameter_status("pgguard.session")
    assert committed["agent"] == {
        "user": "agent",
        "database": db.name,
        "application_name": "teller",
        "address": "127.0.0.1",
    }
    assert committed["policy_hash"] == proxy.events("policy_loaded")[0]["hash"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    example = re.search(r"```json\n(.*?)```", (ROOT / "docs/audit-log.md").read_text(), re.DOTALL)
    documented = json.loads(example[1])
    assert committed.keys() == documented.keys()
    assert committed["receipt"].keys() == documented["receipt"].keys()
    assert committed["sql"] == documented["sql"]


def test_a_full_disk_stalls_nothing_is_reported_and_loses_nothing_once_it_clears(db, audited, path):
    # A file size limit gives what a full disk does: a short write, and then errors. The padding
    # puts the limit far beyond the size of the process's own log.
    path.write_text(json.dumps({"padding": "x" * 1_000_000}) + "\n")
    proxy = audited()
    limit = path.stat().st_size + 100
    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    insert(proxy.connect(), *range(20))
    assert db.ids() == list(range(20))
    wait_until(lambda: proxy.events("audit_log_write_failed"))
    assert path.stat().st_size == limit
    assert proxy.metric("pgguard_audit_write_errors_total") >= 1
    assert "the audit log cannot be written" in proxy.get("/status.json")[1]

    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert len({line["id"] for line in lines(path, 21)[1:]}) == 20
    wait_until(lambda: proxy.events("audit_log_resumed"))
    assert len(proxy.events("audit_log_write_failed")) == 1


@pytest.mark.parametrize("required", [False, True], ids=["optional", "required"])
def test_a_restart_on_a_full_disk_serves_and_the_chain_goes_on_once_it_clears(
    db, guard, path, tmp_path, required
):
    key = tmp_path / "key"
    key.write_text("k" * 32)
    path.write_text(json.dumps({"padding": "x" * 1_000_000}) + "\n")
    proxy = guard(flags=["--audit-log", path, "--audit-key", key, *["--audit-required"] * required])
    lines(path, 2)
    full = (path.stat().st_size + 100, resource.RLIM_INFINITY)
    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, full)
    proxy.connect().execute("SELECT 1")
    wait_until(lambda: proxy.events("audit_log_write_failed"))

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, full)  # for the new process to inherit
    try:
        proxy.restart()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "the audit log cannot be written" in proxy.get("/status.json")[1]
    wait_until(lambda: proxy.metric("pgguard_audit_write_errors_total"), "the metric")
    agent = dial(proxy)
    assert agent.sql("SELECT 2").value == "2"
    error = agent.sql("BEGIN; INSERT INTO t VALUES (1); COMMIT").error
    assert (error and error.rule, db.ids()) == (
        ("audit_unavailable", []) if required else (None, [1])
    )

    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, before)
    wait_until(lambda: proxy.events("audit_log_resumed"))
    assert proxy.stop() == 0
    assert "INSERT INTO t" in path.read_text()
    verified = pgguard("audit", "verify", "--audit-key", key, path)
    assert (verified.returncode, "tore this line" in verified.stdout) == (0, True)


@pytest.mark.parametrize("name", ["audit.jsonl", ".audit.jsonl.head"])
def test_a_file_for_which_there_is_no_room_is_made_once_there_is(path, monkeypatch, name):
    real_open = os.open

    def open_on_full_disk(file, *arguments):
        if os.fspath(file) == str(path.with_name(name)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(file, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_on_full_disk)
        audit = AuditLog(str(path), b"k" * 32)
        audit.put(b'{"type":"early"}\n')
        assert audit.is_behind()
    wait_until(lambda: not audit.is_behind(), "the log to catch up")
    audit.close()
    written = [(line["type"], line["chain"]["number"]) for line in lines(path, 3)]
    assert written == [("chain_opened", 1), ("early", 2), ("chain_closed", 3)]


def test_a_pipe_whose_reader_starts_late_is_failing_until_then(path):
    os.mkfifo(path)
    audit = AuditLog(str(path))
    assert audit.failing
    with path.open() as reader:
        wait_until(lambda: not audit.failing, "the log to open")
        audit.put(b"first\n")
        assert reader.readline() == "first\n"
        audit.close()


def test_a_blocked_pipe_holds_up_neither_sessions_nor_shutdown_and_is_reported(db, audited, pipe):
    proxy = audited()
    insert(proxy.connect(), *range(50))
    assert db.ids() == list(range(50))
    wait_until(lambda: proxy.events("audit_log_write_failed"))
    assert proxy.metric("pgguard_audit_write_errors_total") >= 1

    assert proxy.stop() == 0
    (incomplete,) = proxy.events("audit_log_incomplete")
    assert len([json.loads(line) for line in pipe]) + incomplete["lines"] == 50


def test_a_pipe_whose_reader_restarts_loses_nothing(path, pipe):
    audit = AuditLog(str(path))
    pipe.close()
    audit.put(b"first\n")
    wait_until(lambda: audit.failing, "the write to fail")
    audit.put(b"second\n")

    with path.open() as reader:
        assert [reader.readline(), reader.readline()] == ["first\n", "second\n"]
        audit.close()


def test_lines_past_the_bound_are_counted_and_their_place_is_marked(path, pipe):
    audit = AuditLog(str(path))
    with capture_logs() as logged:
        for number in range(20_000):
            audit.put(json.dumps({"number": number, "padding": "x" * 1000}).encode() + b"\n")
    assert "audit_log_dropping_lines" in [event["event"] for event in logged]

    expected = gaps = 0
    while expected < 20_000:
        line = json.loads(pipe.readline())
        assert line.get("number", expected) == expected
        expected += line.get("lines_dropped", 1)
        gaps += line.get("lines_dropped", 0)
    assert gaps == audit.dropped > 0
    audit.close()


def test_a_line_torn_by_a_crash_does_not_spoil_the_next(path):
    path.write_text('{"version":1,"ty')
    audit = AuditLog(str(path))
    audit.put(b'{"whole":true}\n')
    wait_until(lambda: "whole" in path.read_text(), "the line")
    audit.close()
    assert path.read_text() == '{"version":1,"ty\n{"whole":true}\n'


def test_sighup_moves_to_a_new_file_or_keeps_the_old_one_if_it_cannot(audited, path):
    proxy = audited()
    agent = proxy.connect()
    rotated = path.rename(path.with_suffix(".1"))
    path.mkdir()
    proxy.signal(signal.SIGHUP)
    wait_until(lambda: proxy.events("audit_log_reopen_failed"))
    insert(agent, 1)
    (first,) = lines(rotated, 1)

    path.rmdir()
    proxy.signal(signal.SIGHUP)
    wait_until(lambda: proxy.events("audit_log_reopened"))
    insert(agent, 2)
    (second,) = lines(path, 1)
    assert second["id"] != first["id"]
    assert lines(rotated, 1) == [first]


def test_a_log_that_cannot_be_opened_stops_the_start(postgres, tmp_path):
    path = tmp_path / "no-such-folder" / "audit.jsonl"
    ports = ["--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"]
    started = pgguard("serve", "--upstream", postgres.url, *ports, "--audit-log", path)
    assert started.returncode != 0
    assert str(path) in started.stderr
    assert "Traceback" not in started.stderr


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
def test_a_required_log_that_cannot_be_written_stops_writes_but_not_reads(
    db, guard, path, extended
):
    db.execute("CREATE FUNCTION put(int) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES ($1)'")
    path.write_text(json.dumps({"padding": "x" * 1_000_000}) + "\n")
    proxy = guard(flags=["--audit-log", path, "--audit-required"], autocommit_writes="allow")
    early, hidden, agent = (dial(proxy, extended=extended) for _ in range(3))
    early.each("BEGIN", "INSERT INTO t VALUES (1)")
    hidden.each("BEGIN", "SELECT put(2)")
    resource.prlimit(
        proxy.pid, resource.RLIMIT_FSIZE, (path.stat().st_size, resource.RLIM_INFINITY)
    )
    agent.sql("SELECT 1")
    wait_until(lambda: proxy.events("audit_log_write_failed"))

    for client in early, hidden:
        assert client.sql("COMMIT").error.rule == "audit_unavailable"
    for sql in "INSERT INTO t VALUES (3)", "CREATE INDEX CONCURRENTLY ON t (id)", "SELECT put(4)":
        assert agent.sql(sql).error.rule == "audit_unavailable"
    script = agent.sql("SELECT 1", "INSERT INTO t VALUES (6)")
    assert script.error.rule == "audit_unavailable"
    assert agent.each("BEGIN", "SELECT count(*) FROM t", "COMMIT").tags == ["COMMIT"]
    assert db.ids() == []

    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: "audit log" not in proxy.get("/status.json")[1], "the log to catch up")
    agent.sql("INSERT INTO t VALUES (5)").ok()
    assert db.ids() == [5]
    as_its_rule = '"rule":"audit_unavailable","sqlstate"'
    wait_until(lambda: path.read_text().count(as_its_rule) == 6, "their lines")
