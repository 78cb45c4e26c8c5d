"""Prisma and TypeORM."""

import shutil
from pathlib import Path

from support import program
from support.recipes import recipe

LONE = "pgguard[write_outside_transaction]"


def test_prisma_transacts_while_a_lone_write_is_refused(db, guard, tool, node, tmp_path):
    columns = "id serial PRIMARY KEY, customer int REFERENCES customers, amount int"
    db.connect().execute(f"CREATE TABLE refunds ({columns})")
    shutil.copy(Path(__file__).parent / "programs" / "schema.prisma", tmp_path)
    # Generating a client needs no schema engine, but Prisma fetches one unless it is given a path.
    offline = {"PRISMA_SCHEMA_ENGINE_BINARY": str(program("false")), "CHECKPOINT_DISABLE": "1"}
    tool("stacks-node/node_modules/prisma/build/index.js", "generate", **offline)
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
