"""MCP Toolbox for Databases, which sends one statement a call, from a pool."""

import re
from contextlib import asynccontextmanager

from mcp import ClientSession, StdioServerParameters, stdio_client

from support import ROOT, missing, program
from support.recipes import recipe

DEBIT = "UPDATE customers SET credit = credit - 3 WHERE id = 1"
CREDIT = "UPDATE customers SET credit = credit + 3 WHERE id = 2"
CREDITS = "SELECT credit FROM customers ORDER BY id"
FIXED_TOOL = """
kind: source
name: shop
type: postgres
host: ${POSTGRES_HOST}
port: ${POSTGRES_PORT}
database: ${POSTGRES_DATABASE}
user: ${POSTGRES_USER}
password: ${POSTGRES_PASSWORD}
---
kind: tool
name: reward
type: postgres-sql
source: shop
description: Gives a customer one credit.
statement: UPDATE customers SET credit = credit + 1 WHERE id = $1
parameters: [{name: id, type: integer, description: The customer.}]
"""


@asynccontextmanager
async def toolbox(proxy, folder, *flags):
    """Gives a function that calls a tool, and returns the text that the agent would read."""
    launcher = ROOT / ".tools/stacks-node/node_modules/@toolbox-sdk/server/bin/run.js"
    if not launcher.exists():
        missing("Toolbox (from scripts/install-stacks)")
    db = proxy.db
    login = {"PORT": proxy.port, "DATABASE": db.name, "USER": db.user, "PASSWORD": db.password}
    server = StdioServerParameters(
        command=str(program("node")),
        args=[str(launcher), *flags, "--stdio", "--disable-version-check"],
        env={
            f"POSTGRES_{name}": str(each) for name, each in {"HOST": "127.0.0.1", **login}.items()
        },
        cwd=folder,
    )
    with (folder / "server.log").open("w") as log:
        async with stdio_client(server, log) as streams, ClientSession(*streams) as session:
            await session.initialize()

            async def call(sql=None, tool="execute_sql", **fields):
                result = await session.call_tool(tool, {"sql": sql} if sql else fields)
                return "".join(part.text for part in result.content)

            yield call


async def test_an_agent_that_follows_the_errors_commits_its_job_once(db, guard, tmp_path):
    proxy = guard(recipe("MCP Toolbox for Databases"))
    async with toolbox(proxy, tmp_path, "--prebuilt", "postgres") as call:
        assert "customers" in await call(tool="list_tables")
        refusal = await call(DEBIT)
        assert "pgguard[write_outside_transaction]" in refusal
        several = await call(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT")
        assert "cannot insert multiple commands" in several
        await call("BEGIN")
        assert "pgguard[write_outside_transaction]" in await call(DEBIT)
        assert db.column(CREDITS) == [10, 20]

        comment = re.search(r"/\* pgguard key='[^']+' \*/", refusal)[0]
        assert comment in several
        job = f"{comment} WITH debit AS ({DEBIT}) {CREDIT}"
        assert "pgguard[" not in await call(job)
        assert "pgguard[already_applied]" in await call(job)
        assert db.column(CREDITS) == [7, 23]
        assert "23" in await call(CREDITS)
        assert "pgguard[not_allowed]" in await call(tool="list_active_queries")


async def test_a_tool_with_a_fixed_statement_runs_as_a_whole_job(db, guard, tmp_path):
    (tmp_path / "tools.yaml").write_text(FIXED_TOOL)
    proxy = guard(recipe("MCP Toolbox for Databases", autocommit_writes="single"))
    async with toolbox(proxy, tmp_path, "--config", "tools.yaml") as call:
        for customer in 1, 2:
            assert "pgguard[" not in await call(tool="reward", id=customer)
    assert db.column(CREDITS) == [11, 21]
