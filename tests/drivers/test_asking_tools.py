"""Held, approved and sent again, through unmodified tools."""

import asyncio
import datetime
import decimal
import json
import os
import sys
import uuid

import asyncpg
import pytest
from alembic import command
from alembic.config import Config
from drivers.bridged_clients import HERE, installed
from drivers.python_clients import DriverError
from drivers.rules import INSERT, MIGRATION_POLICY
from drivers.test_mcp_servers import postgres_mcp, serve
from sqlalchemy import make_url
from sqlalchemy.exc import DBAPIError

from support import psql, run
from support.approvals import Desk, request_in

BULK = "UPDATE items SET n = n + 1 WHERE id > 0"
OTHER = "UPDATE items SET n = n + 2 WHERE id > 0"
MIGRATING = MIGRATION_POLICY.read_text()


@pytest.fixture
def desk(db):
    return Desk(db, 2500)


async def through_psql(proxy, _folder, *calls):
    return [psql(proxy.dsn, "-c", "BEGIN", "-c", sql, "-c", "COMMIT").stderr for sql in calls]


async def through_langchain(proxy, _folder, *calls):
    url = proxy.dsn.replace("postgresql:", "postgresql+psycopg2:", 1)
    command = [installed("langchain/bin/python"), "-I", HERE / "langchain_tool.py", url, *calls]
    return json.loads((await asyncio.to_thread(run, *command, env={})).stdout)


async def through_postgres_mcp(proxy, folder, *calls):
    async with postgres_mcp(folder, proxy) as call:
        return [await call(sql) for sql in calls]


async def through_dbhub(proxy, folder, *calls):
    options = ["--transport=stdio", f"--dsn={proxy.dsn}"]
    async with serve(folder, "node/node_modules/.bin/dbhub", "execute_sql", *options) as call:
        return [await call(f"BEGIN; {sql}; COMMIT") for sql in calls]


@pytest.mark.parametrize(
    "through", [through_psql, through_langchain, through_postgres_mcp, through_dbhub]
)
async def test_a_bulk_update_commits_once_through_another_replica_or_is_denied_with_a_note(
    desk, guard, tmp_path, through
):
    first, second = guard(approve_above_rows=100), guard(approve_above_rows=100)
    wanted, unwanted = map(request_in, await through(first, tmp_path, BULK, OTHER))
    assert (desk.total(), desk.find(wanted).rows) == (0, 2500)
    desk.approve(wanted)
    desk.deny(unwanted, "One is enough")
    resent, repeated, denied = await through(second, tmp_path, BULK, BULK, OTHER)
    assert "pgguard[" not in resent
    assert "pgguard[already_applied]" in repeated
    assert "pgguard[approval_denied]" in denied
    assert "One is enough" in denied
    assert desk.total() == 2500


def test_each_drivers_parameters_are_shown_and_match_on_a_used_connection(db, desk, guard, connect):
    client = connect(guard(approve_above_rows=6))

    def send(last):
        client.begin()
        for number in [*range(7), last]:  # past the point at which drivers prepare it
            client.execute(INSERT, number)
        client.commit()

    def request(last):
        with pytest.raises(DriverError) as caught:
            send(last)
        return request_in(str(caught.value))

    first = request(77)
    write = desk.contents(first).writes[-1]
    assert "77" in [write.text[-3:-1], *[each.text for each in write.runs[-1].parameters]]
    desk.approve(first)
    assert request(78) != first
    send(77)
    assert db.ids() == [*range(7), 77]


async def test_asyncpgs_untyped_binary_parameters_read_as_values(db, desk, guard):
    db.execute("CREATE TABLE typed (a numeric, b uuid, c date, d int8[], e jsonb, at timestamptz)")
    proxy = guard(approve_tables=["*.typed"], approval_ignores=["*.at"])
    values = [decimal.Decimal("1.50"), uuid.UUID(int=1), datetime.date(2024, 2, 29), [7, 8], "[1]"]

    async def send():
        connection = await asyncpg.connect(proxy.dsn)
        sql = "INSERT INTO typed (a, b, c, d, e, at) VALUES ($1, $2, $3, $4, $5, $6)"
        try:
            async with connection.transaction():
                await connection.execute(sql, *values, datetime.datetime.now(datetime.UTC))
        finally:
            await connection.close()

    with pytest.raises(asyncpg.PostgresError) as caught:
        await send()
    request = request_in(str(caught.value))
    *shown, stamp = desk.contents(request).writes[0].runs[0].parameters
    assert [each.text for each in shown] == ["1.50", str(values[1]), "2024-02-29", "{7,8}", "[1]"]
    assert stamp.ignored == "typed.at"
    desk.approve(request)
    await send()
    assert db.column("SELECT a FROM typed") == values[:1]


def test_a_django_migration_asks_only_to_drop_a_column(db, desk, guard):
    proxy = guard(MIGRATING)
    settings = {
        "DJANGO_SETTINGS_MODULE": "stock_settings",
        "PGHOST": proxy.host,
        "PGPORT": str(proxy.port),
        "PGDATABASE": db.name,
        "PGUSER": db.user,
        "PGPASSWORD": db.password,
    }

    def migrate():
        options = {"cwd": HERE / "django_project", "env": os.environ | settings}
        return run(sys.executable, "-m", "django", "migrate", **options)

    request = request_in(migrate().stderr)
    assert db.column("SELECT name FROM django_migrations") == ["0001_created", "0002_grown"]
    assert db.column("SELECT shelf FROM stock_part") == ["top"]
    assert [each.destroyed for each in desk.all()] == [["drop column public.stock_part.shelf"]]
    desk.approve(request)
    assert migrate().returncode == 0
    assert "shelf" not in db.value("SELECT to_json(stock_part) FROM stock_part")


ALEMBIC_STEPS = {
    "created": "op.create_table('parts', sa.Column('id', sa.Integer), sa.Column('shelf', sa.Text))",
    "filled": "op.execute(\"INSERT INTO parts VALUES (1, 'top')\")",
    "grown": "op.add_column('parts', sa.Column('n', sa.Integer));"
    " op.execute('UPDATE parts SET n = 0')",
    "shrunk": "op.drop_column('parts', 'shelf')",
}


@pytest.mark.parametrize("dialect", ["postgresql+psycopg", "postgresql+psycopg2"])
def test_an_alembic_migration_asks_only_to_drop_a_column(db, desk, guard, tmp_path, dialect):
    for earlier, (name, step) in zip([None, *ALEMBIC_STEPS], ALEMBIC_STEPS.items(), strict=False):
        (tmp_path / f"{name}.py").write_text(
            "import sqlalchemy as sa\nfrom alembic import op\n"
            f"revision, down_revision = {name!r}, {earlier!r}\ndef upgrade(): {step}\n"
        )
    config = Config(attributes={"url": make_url(guard(MIGRATING).dsn).set(drivername=dialect)})
    config.set_main_option("script_location", str(HERE / "alembic_project"))
    config.set_main_option("path_separator", "os")
    config.set_main_option("version_locations", str(tmp_path))

    with pytest.raises(DBAPIError) as caught:
        command.upgrade(config, "head")
    assert db.rows("TABLE parts") == [(1, "top", 0)]
    assert [each.destroyed for each in desk.all()] == [["drop column public.parts.shelf"]]
    desk.approve(request_in(str(caught.value)))
    command.upgrade(config, "head")
    assert (db.rows("TABLE parts"), db.column("TABLE alembic_version")) == ([(1, 0)], ["shrunk"])
