"""Three published MCP servers, driven over MCP as an agent's host drives them.

A server takes seconds to start, so each test plays a whole conversation. A policy that changes in
the middle of one is reloaded under the running server.
"""

import json
from contextlib import asynccontextmanager

from drivers.bridged_clients import installed
from drivers.rules import (
    CONSERVED,
    CREDIT,
    DEBIT,
    RECORD_FREE,
    RECORD_TAKEN,
    RIGHT_READ,
    WRONG_READ,
    keyed,
)
from mcp import ClientSession, MCPError, StdioServerParameters, stdio_client

from support import wait_until

TRANSFER = f"{DEBIT}; {RECORD_FREE}; {CREDIT}"


@asynccontextmanager
async def serve(folder, path, sql_tool, *arguments):
    """Gives a function that calls a tool, and returns the text that the agent would read."""
    server = StdioServerParameters(command=str(installed(path)), args=list(arguments), cwd=folder)
    with (folder / "server.log").open("w") as log:
        async with stdio_client(server, log) as streams, ClientSession(*streams) as session:
            await session.initialize()

            async def call(sql=None, tool=sql_tool, **fields):
                try:
                    result = await session.call_tool(tool, {"sql": sql} if sql else fields)
                except MCPError as error:
                    return str(error)
                return "".join(part.text for part in result.content)

            yield call


def postgres_mcp(folder, proxy, mode="unrestricted"):
    path = "postgres-mcp/bin/postgres-mcp"
    return serve(folder, path, "execute_sql", f"--access-mode={mode}", proxy.dsn)


async def test_through_postgres_mcp_a_check_stops_a_transfer_in_three_calls(db, guard, tmp_path):
    db.install_ledger()
    async with postgres_mcp(tmp_path, guard(check=[CONSERVED])) as call:
        assert "pgguard[check_failed]" in await call(DEBIT)
        error = await call(RECORD_TAKEN)
        assert "duplicate key" in error
        assert "still committed" not in error
        assert "pgguard[check_failed]" in await call(CREDIT)
        assert db.balances() == [500, 0]

        assert await call(keyed(TRANSFER)) == "No results"
        assert db.balances() == [400, 100]
        assert "pgguard[already_applied]" in await call(keyed(TRANSFER))
        assert db.balances() == [400, 100]


async def test_through_postgres_mcp_the_agent_learns_what_committed(db, guard, tmp_path):
    async with postgres_mcp(tmp_path, guard()) as call:
        assert "pgguard[phantom_transaction]" in await call("BEGIN")

        assert await call(DEBIT) == "No results"
        error = await call(RECORD_TAKEN)
        assert "duplicate key" in error
        assert "still committed from earlier: UPDATE accounts (1 row" in error
        assert db.balances() == [400, 0]

        # It has reconnected since the error.
        receipt = await call("SHOW pgguard.receipt")
        assert "rolled_back" in receipt
        assert '"other_session":true' in receipt.replace(" ", "")

        assert "duplicate key" in await call(f"BEGIN; {DEBIT}; {RECORD_TAKEN}; {CREDIT}; COMMIT")
        assert db.balances() == [400, 0]
        assert await call(TRANSFER) == "No results"
        assert db.balances() == [300, 100]
        assert await call(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT") == "No results"
        assert db.balances() == [200, 200]


async def test_restricted_postgres_mcp_works_in_a_read_only_profile(guard, tmp_path):
    proxy = guard(allow=["read"])
    async with postgres_mcp(tmp_path, proxy, "restricted") as call:
        assert '"area" does not exist' in await call(WRONG_READ)
        assert "south" in await call(RIGHT_READ)
        assert "accounts" in await call(tool="list_objects", schema_name="public")
        details = await call(tool="get_object_details", schema_name="public", object_name="orders")
        assert "orders_pkey" in details
        assert "Scan" in await call(RIGHT_READ, tool="explain_query")
    assert proxy.metric("pgguard_refusals_total") == 0


async def test_server_postgres_cannot_write_by_ending_its_read_only_transaction(
    db, guard, tmp_path
):
    proxy = guard()
    path = "node/node_modules/.bin/mcp-server-postgres"
    async with serve(tmp_path, path, "query", proxy.dsn) as call:
        assert "[pgguard: next=fix" in await call(WRONG_READ)
        assert json.loads(await call(RIGHT_READ))[2] == {"region": "south"}
        assert "pgguard[write_outside_transaction]" in await call(f"COMMIT; {DEBIT}")

        # A whole transaction breaks no rule of the default policy.
        proxy.reload(allow=["read"])
        assert "pgguard[not_allowed]" in await call(f"COMMIT; BEGIN; {DEBIT}; COMMIT")
        assert "south" in await call(RIGHT_READ)
    assert db.balances() == [500, 0]


async def test_dbhub_is_held_to_whole_units_and_never_stuck(db, guard, tmp_path):
    db.install_ledger()
    path = "node/node_modules/.bin/dbhub"
    options = ["--transport=stdio", f"--dsn={guard().dsn}"]
    async with serve(tmp_path, path, "execute_sql", *options) as call:

        async def succeeds(sql):
            return json.loads(await call(sql))["success"]

        assert "accounts" in await call(tool="search_objects", object_type="table")
        assert "pgguard[write_outside_transaction]" in await call(DEBIT)

        assert await succeeds("BEGIN")
        assert '"area\\" does not exist' in await call(WRONG_READ)
        assert "south" in await call(RIGHT_READ)
        assert await succeeds("ROLLBACK")

        assert await succeeds("BEGIN")
        assert await succeeds(DEBIT)
        assert "duplicate key" in await call(RECORD_TAKEN)
        wait_until(lambda: set(db.sessions()) == {"idle"}, "pgguard's rollback")
        # Several statements arrive inside a BEGIN of dbhub's own, which must not end the failure.
        assert "pgguard[transaction_failed]" in await call(f"{RECORD_FREE}; {CREDIT}")
        assert "pgguard[nothing_committed]" in await call("COMMIT")
        assert db.balances() == [500, 0]

        assert await succeeds(f"SET LOCAL pgguard.key = 'job-1'; {TRANSFER}")
        assert "pgguard[already_applied]" in await call(keyed(TRANSFER))
        assert db.balances() == [400, 100]
        assert await succeeds(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT")
        assert db.balances() == [300, 200]
