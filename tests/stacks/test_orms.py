"""Prisma, Kysely and TypeORM."""

import shutil
from pathlib import Path

import pytest

from support import journal, program
from support.approvals import Desk, request_in
from support.recipes import recipe

LONE = "pgguard[write_outside_transaction]"


@pytest.fixture
def prisma(tool, node_modules, tmp_path):
    shutil.copy(Path(__file__).parent / "programs" / "schema.prisma", tmp_path)
    # Generating a client needs no schema engine, but Prisma fetches one unless it is given a path.
    offline = {"PRISMA_SCHEMA_ENGINE_BINARY": str(program("false")), "CHECKPOINT_DISABLE": "1"}
    tool("stacks-node/node_modules/prisma/build/index.js", "generate", **offline)


def test_prisma_commits_new_keys_and_stamps_after_one_approval(db, guard, prisma, node):
    db.connect().execute("""
        CREATE TABLE campaigns (id text PRIMARY KEY, name text);
        CREATE TABLE vouchers (
            id text PRIMARY KEY, code text UNIQUE, campaign text REFERENCES campaigns, amount int,
            issued timestamp(3) DEFAULT CURRENT_TIMESTAMP, touched timestamp(3))
    """)
    desk = Desk(db)
    journal.watch(db)
    dsn = guard(recipe("Prisma", approval_ignores=[])).dsn
    request = request_in(node("vouchers.mjs", dsn))
    assert request_in(node("vouchers.mjs", dsn)) == request
    desk.approve(request)
    assert node("vouchers.mjs", dsn) == "committed"
    assert f"have already committed, as {request}" in node("vouchers.mjs", dsn)
    assert db.value("SELECT count(*) FROM vouchers") == 1500


def test_a_kysely_migration_commits_after_one_approval(db, guard, node):
    desk = Desk(db)
    journal.watch(db)
    dsn = guard(recipe("Migrations", approval_ignores=[])).dsn
    desk.approve(request_in(node("migrator.mjs", dsn)))
    assert node("migrator.mjs", dsn) == "committed"
    assert db.column("SELECT cents FROM customers ORDER BY id") == [1000, 2000]
    assert db.column("SELECT name FROM kysely_migration") == ["1_cents"]


def test_prisma_transacts_while_a_lone_write_is_refused(db, guard, prisma, node):
    columns = "id serial PRIMARY KEY, customer int REFERENCES customers, amount int"
    db.connect().execute(f"CREATE TABLE refunds ({columns})")
    journal.watch(db)
    seen = node("client.mjs", guard(recipe("Prisma")).dsn)
    assert "Unique constraint failed" in seen["broken"]
    for step in "loneWrite", "loneCreate", "listOfOne":
        assert LONE in seen[step]
    assert seen["refunded"] == [["c@example.com", 4]]
    assert db.column("SELECT credit FROM customers ORDER BY id") == [107, 24, 0]


def test_typeorm_migrates_and_saves_while_a_lone_write_is_refused(db, guard, node):
    migrated = node("entities.mjs", guard(recipe("Migrations")).dsn, "migrate")
    assert migrated["ran"] == ["Indexed1700000000000"]
    seen = node("entities.mjs", guard(recipe("TypeORM")).dsn, "use")
    assert "duplicate key" in seen["nested"]
    assert LONE in seen["loneWrite"]
    assert db.rows("SELECT title, open FROM tickets ORDER BY 1") == [("a", False), ("c", True)]


def test_typeorm_reads_however_often_it_fails_to_create_an_extension(db, guard, node):
    db.connect().execute("CREATE TABLE tickets AS SELECT gen_random_uuid() AS id")
    proxy = guard(recipe("TypeORM"))
    assert node("entities.mjs", proxy.dsn, "restart")["counts"] == [1] * 7
    assert proxy.metric("pgguard_refusals_total", rule="not_allowed") == 5
