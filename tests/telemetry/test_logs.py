"""The process's log. Each test runs a process of its own, since logging is set up once for each."""

import json
import subprocess
import sys

import pytest

from support import run

PRELUDE = """
import asyncio, sys, structlog
from pgguard.telemetry import logs
logs.configure("info", sys.argv[1])
log = structlog.get_logger()
secret = "from" + "-a-client"
"""


def command(program, log_format="json"):
    return [sys.executable, "-c", f"{PRELUDE}{program}\nlogs.flush()", log_format]


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_an_exception_is_logged_with_its_type_and_frames_but_not_its_message(log_format):
    program = """
def convert(text): int(text)
try: convert(secret)
except ValueError: log.exception("crashed")
async def main():
    asyncio.get_running_loop().call_soon(convert, secret)
    await asyncio.sleep(0)
asyncio.run(main())
"""
    own, librarys = run(*command(program, log_format)).stderr.splitlines()
    assert "crashed" in own
    assert "Exception in callback convert" in librarys
    for line in (own, librarys):
        assert "ValueError" in line
        assert " convert" in line
        assert "from-a-client" not in line


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_name_cannot_forge_a_line_or_drive_a_terminal(log_format):
    program = r"log.info('opened', name='a\nb\x1b[2J\udcff'); log.debug('hidden')"
    (line,) = run(*command(program, log_format)).stderr.splitlines()
    assert line.isprintable()


def test_a_blocked_stderr_stalls_nothing_and_the_lost_lines_are_counted():
    program = """
for _ in range(3000): log.info("filler", text="x" * 10_000)
print(logs.dropped_lines(), flush=True)
logs.FLUSH_SECONDS = 60
"""
    pipe = subprocess.PIPE
    with subprocess.Popen(command(program), stdout=pipe, stderr=pipe) as process:
        dropped = int(process.stdout.readline())
        lines = [json.loads(line) for line in process.stderr]

    assert dropped > 0
    assert sum(line["lines"] for line in lines if line["event"] == "log_lines_dropped") == dropped
    assert sum(line["event"] == "filler" for line in lines) == 3000 - dropped
