"""`pgguard audit verify`, on logs that were really written and then edited."""

import gzip
import hmac
import json
import re
import resource
import signal

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from pgguard.cli.audit import command
from pgguard.telemetry.audit import AuditLog, line
from pgguard.telemetry.chain import head_file
from support import pgguard, release, wait_until

KEY = b"0123456789abcdef" * 2


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_bytes(KEY + b"\n")
    return tmp_path / "key"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def verify(key):
    def run(*arguments):
        arguments = ["verify", "--json", "--audit-key", key, *arguments]
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout)

    return run


def write(audit, count):
    for number in range(count):
        audit.put(line("attempt", {"id": number}))
    assert audit.flush(30) == 0


def one_run(path, count, key=KEY):
    audit = AuditLog(str(path), key)
    write(audit, count)
    audit.close()


@pytest.fixture
def lines(path):
    """Three runs of five lines each: an opening, three attempts and a closing."""
    for _ in range(3):
        one_run(path, 3)
    return path.read_bytes().splitlines(keepends=True)


def fault_in(verify, path, lines):
    path.write_bytes(b"".join(lines))
    status, report = verify(path)
    assert status == 1, report
    return report["fault"]["line"], report["fault"]["kind"]


def test_every_removal_is_named(verify, path, lines):
    for start in range(len(lines)):
        for end in range(start + 1, len(lines) + 1):
            assert fault_in(verify, path, lines[:start] + lines[end:]) == (start + 1, "removed")


def test_every_move_and_repeat_is_named(verify, path, lines):
    for first in range(len(lines)):
        repeated = [*lines[: first + 1], *lines[first:]]
        assert fault_in(verify, path, repeated) == (first + 2, "reordered")
        for second in range(first + 1, len(lines)):
            swapped = list(lines)
            swapped[first], swapped[second] = lines[second], lines[first]
            number, kind = fault_in(verify, path, swapped)
            assert (number, kind in ("reordered", "removed")) == (first + 1, True)
    swapped = [*lines[:2], lines[3], lines[2], *lines[4:]]
    assert fault_in(verify, path, swapped) == (3, "reordered")


@given(data=st.data())
def test_every_changed_byte_is_named(verify, path, lines, data):
    index = data.draw(st.integers(0, len(lines) - 1))
    text = bytearray(lines[index])
    at = data.draw(st.integers(0, len(text) - 2))
    text[at] = data.draw(st.integers(32, 255).filter(lambda byte: byte != text[at]))
    edited = [*lines[:index], bytes(text), *lines[index + 1 :]]
    assert fault_in(verify, path, edited) == (index + 1, "changed")


def test_an_inserted_or_stripped_line_is_named(verify, path, lines):
    for index in range(len(lines) + 1):
        for forged in line("attempt", {"id": "forged"}), b"not json\n":
            assert fault_in(verify, path, [*lines[:index], forged, *lines[index:]])[0] == index + 1
    stripped = [re.sub(rb',"chain":.*', b"}", each) for each in lines]
    for count in range(1, len(lines)):
        assert fault_in(verify, path, stripped[:count] + lines[count:])[0] == 1
    assert fault_in(verify, path, stripped)[0] == 1


def test_without_its_head_a_cut_end_is_unproven(verify, path, lines):
    head_file(path).unlink()
    assert verify("--strict", path)[0] == 0
    path.write_bytes(b"".join(lines[:-1]))
    status, report = verify(path)
    assert (status, "no closing line" in report["unproven"][0]) == (0, True)
    assert verify("--strict", path)[0] == 1


def test_lines_cut_off_while_the_proxy_was_down_stay_missed(verify, path, lines):
    path.write_bytes(b"".join(lines[:-2]))
    one_run(path, 1)
    assert verify(path)[1]["fault"]["line"] == len(lines) - 1


def test_the_hash_is_what_the_reference_says(lines):
    covered, mac = re.fullmatch(rb'(.*),"mac":"(\w+)"}}\n', lines[1]).groups()
    assert hmac.new(KEY, covered, "sha256").hexdigest() == mac.decode()
    assert json.loads(lines[2])["chain"]["previous"] == mac.decode()


def test_a_log_as_people_save_it_verifies(verify, path, lines):
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(each[:-1] + b"\r\n" for each in lines))
    assert verify("--strict", path)[1]["chained"] == len(lines)
    assert verify("--strict", path)[0] == 0
    assert verify(path.with_name("missing"))[0] == 2


def test_an_excerpt_may_begin_anywhere_but_not_skip(verify, path, lines):
    path.write_bytes(b"".join(lines[2:13]))
    assert verify("--excerpt", path)[0] == 0
    path.write_bytes(b"".join(lines[2:7] + lines[8:13]))
    assert verify("--excerpt", path)[0] == 1


def test_a_changed_key_needs_both(verify, path, lines, tmp_path):
    (tmp_path / "new").write_bytes(KEY[::-1])
    one_run(path, 1, KEY[::-1])
    assert verify(path)[1]["fault"]["line"] == len(lines) + 1
    assert verify("--audit-key", tmp_path / "new", path)[0] == 0


def test_two_processes_can_share_a_file_and_a_crash_can_tear_a_line(verify, path):
    old = AuditLog(str(path), KEY)
    write(old, 2)
    new = AuditLog(str(path), KEY)
    for audit in new, old, new:
        write(audit, 2)
    old.close()
    new.stop()
    with path.open("ab") as file:
        file.write(b'{"version":1,"ty')
    assert verify(path)[0] == 0
    one_run(path, 1)
    status, report = verify(path)
    assert (status, report["chained"]) == (0, 14)
    assert "a crash tore" in report["unproven"][0]


def test_a_proxys_chain_runs_through_an_upgrade_rotations_a_full_disk_and_restarts(
    guard, key, path, verify
):
    def attempt(proxy, number):
        proxy.connect().execute(f"SELECT {number} AS n{number}")

    def await_line(number):
        wait_until(lambda: path.exists() and f"n{number}" in path.read_text(), "the line")

    old = guard(flags=["--audit-log", path], env=release.FIRST.env())
    attempt(old, 1)
    assert old.stop() == 0
    released = pgguard("audit", "verify", "--audit-key", key, path)
    assert (released.returncode, "unchained" in released.stdout) == (0, True)
    assert verify("--strict", path)[0] == 1

    # The padding puts the limit on a file's size far beyond that of the process's own log.
    path.write_text(path.read_text() + json.dumps({"padding": "x" * 1_000_000}) + "\n")
    proxy = guard(flags=["--audit-log", path, "--audit-key", key])
    attempt(proxy, 2)
    await_line(2)
    limit = path.stat().st_size + 100
    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    attempt(proxy, 3)
    wait_until(lambda: proxy.events("audit_log_write_failed"))
    first = path.rename(path.with_suffix(".3"))
    proxy.signal(signal.SIGHUP)
    await_line(3)
    proxy.restart()
    attempt(proxy, 4)
    assert proxy.stop() == 0
    second = path.with_suffix(".2.gz")
    second.write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    proxy.restart()
    attempt(proxy, 5)
    await_line(5)

    status, report = verify(first, second, path)
    assert (status, report["unchained"], report["chained"]) == (0, 2, 9)
    assert verify(second, path)[0] == 0
    assert verify(first, path)[1]["fault"]["kind"] == "removed"
    assert "oldest file first" in verify(first, path, second)[1]["fault"]["message"]
    assert KEY.decode() not in proxy.log()
