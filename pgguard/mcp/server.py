"""The tools as an MCP server, and its transport on standard input and output."""

from collections.abc import Callable
from typing import Any, Final

import anyio
import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from pgguard import __version__
from pgguard.mcp.definitions import INSTRUCTIONS, TOOLS
from pgguard.mcp.results import Result
from pgguard.mcp.tools import Given, Tools

MAX_CALLS: Final = 20  # at once, and so connections to the proxy; more wait their turn
LOOK_SECONDS: Final = 1.0
_UNSETTLED: Final = ("pending", "approved", "in_progress", "not_found")

Context = ServerRequestContext[Any, Any]


def build_server(tools_for: Callable[[Context], Tools]) -> Server[Any]:
    listed = [types.Tool.model_validate(each) for each in TOOLS]
    limiter = anyio.CapacityLimiter(MAX_CALLS)

    async def run(tools: Tools, name: str, given: Given) -> Result:
        try:
            return await anyio.to_thread.run_sync(
                tools.call, name, given, abandon_on_cancel=True, limiter=limiter
            )
        except anyio.get_cancelled_exc_class():
            tools.client.interrupt()  # which rolls back, unless COMMIT has been sent
            raise

    async def list_tools(_: Context, __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        tools, given = tools_for(context), call.arguments or {}
        result = await run(tools, call.name, given)
        if call.name == "status" and not result.is_error:
            with anyio.move_on_after(given.get("wait_seconds") or 0):
                while result.fields.get("status") in _UNSETTLED:
                    await anyio.sleep(LOOK_SECONDS)
                    result = await run(tools, call.name, given)
        return types.CallToolResult(
            content=[types.TextContent(text=result.text)],
            structured_content=result.structured,
            is_error=result.is_error,
        )

    return Server(
        "pgguard",
        version=__version__,
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def serve_stdio(new_tools: Callable[[], Tools]) -> None:
    async def serve() -> None:
        server = build_server(lambda _: new_tools())
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    anyio.run(serve)
