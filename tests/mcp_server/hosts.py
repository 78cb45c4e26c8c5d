"""`pgguard mcp` under the official SDKs' clients.

with python_host("--dsn", proxy.dsn) as call:
    call("query", sql="SELECT 1")["rows"]

A result is its structured content, with `is_error` added.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from drivers.bridged_clients import installed, start_bridge
from mcp import Client, StdioServerParameters, stdio_client

from support import PGGUARD, program


def unwrap(result):
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
    return {**result["structuredContent"], "is_error": result.get("isError", False)}


@contextmanager
def calling(transport):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(transport)) as client,
    ):

        def call(tool, **arguments):
            result = portal.call(client.call_tool, tool, arguments)
            return unwrap(result.model_dump(by_alias=True))

        call.start = lambda tool, **given: portal.start_task_soon(client.call_tool, tool, given)
        call.tools = portal.call(client.list_tools).tools
        yield call


def python_host(*flags, **env):
    arguments = [*PGGUARD[1:], "mcp", *map(str, flags)]
    server = StdioServerParameters(command=PGGUARD[0], args=arguments, env={**os.environ, **env})
    return calling(stdio_client(server, sys.__stderr__))


@contextmanager
def typescript_host(*flags):
    script = Path(__file__).with_name("client.mjs")
    packages = installed("node/package.json")
    with start_bridge(program("node"), script, packages, *PGGUARD, "mcp", *flags) as process:

        def call(tool, **arguments):
            line = json.dumps({"name": tool, "arguments": arguments})
            print(line, file=process.stdin, flush=True)
            return unwrap(json.loads(process.stdout.readline()))

        yield call
