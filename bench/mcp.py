"""How long an MCP client waits for `pgguard mcp --upstream`."""

import json
import subprocess
import sys
import time

from bench.report import Spread, duration, table
from bench.rig import NAME, PGGUARD, Rig, output_of
from pgguard.demo.processes import LaunchError

HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}
CALL = {"name": "query", "arguments": {"sql": "SELECT 1"}}


def first_call(rig: Rig) -> str:
    """Beside the import of the SDK alone, which is the least that any server on it can take."""
    calls, imports = [], []
    for _ in range(rig.rounds):
        calls.append(_seconds_to_answer(rig))
        start = time.perf_counter()
        output_of([sys.executable, "-c", "import mcp.server.lowlevel, os; os._exit(0)"])
        imports.append(time.perf_counter() - start)
    ratio = Spread.of([call / alone for call, alone in zip(calls, imports, strict=True)])
    medians = [duration(Spread.of(each).median) for each in (calls, imports)]
    header = ["Command", "To the first answer", "Importing the SDK alone", "Ratio"]
    return table("Starting the MCP server", header, [["`mcp --upstream`", *medians, str(ratio)]])


def _seconds_to_answer(rig: Rig) -> float:
    command = [rig.builds[PGGUARD], "mcp", "--upstream", rig.server.dsn(NAME, NAME)]
    start = time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=rig.folder) as server:

        def send(**message: object) -> None:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        send(id=1, method="initialize", params=HELLO)
        server.stdout.readline()
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params=CALL)
        answer = server.stdout.readline()
        seconds = time.perf_counter() - start
    if '"rows":[[1]]' not in answer:
        raise LaunchError(f"pgguard mcp answered {answer!r}")
    return seconds
