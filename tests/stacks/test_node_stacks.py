"""Sequelize, Knex and drizzle-kit."""

import json
from contextlib import suppress

from support import wait_until
from support.recipes import recipe

TAGS = "SELECT name, uses FROM tags ORDER BY name"
DRIZZLE_TABLE = """
export const notes = pgTable("notes", {
  id: serial().primaryKey(),
  customer: integer().references(() => customers.id),
});
"""


def test_sequelize_finds_or_creates_while_a_lone_write_is_refused(db, guard, node):
    node("models.mjs", guard(recipe("Migrations")).dsn, "setup")
    seen = node("models.mjs", guard(recipe("Sequelize")).dsn, "use")
    assert seen["created"] == [False, True]
    assert "pgguard[write_outside_transaction]" in seen["loneWrite"]
    assert db.rows(TAGS) == [("a", 5), ("it's; new", 0)]


def test_sequelize_shows_the_first_cause_of_a_refusal(db, guard, node):
    node("models.mjs", guard(recipe("Migrations")).dsn, "setup")
    proxy = guard(recipe("Sequelize", temporary_objects=False))
    assert 'CREATE FUNCTION: allow lacks "ddl"' in node("models.mjs", proxy.dsn, "use")["created"]
    wait_until(lambda: proxy.events("refusal"), "the log")
    assert proxy.events("refusal")[0]["admitted_by"] == "temporary_objects"
    assert db.rows(TAGS) == [("a", 5)]


def test_knex_migrates_and_transacts_while_a_lone_write_is_refused(db, guard, node):
    migrating = guard(recipe("Migrations")).dsn
    assert node("queries.mjs", migrating, "latest") == ["1_refunds.mjs", "2_indexed.mjs"]
    assert node("queries.mjs", migrating, "latest") == []
    assert db.value("SELECT indisvalid FROM pg_index WHERE indexrelid = 'by_customer'::regclass")
    assert node("queries.mjs", guard(recipe("Knex")).dsn, "use") == "write_outside_transaction"
    assert db.rows("SELECT customer, amount FROM refunds") == [(1, 3)]
    assert db.column("SELECT credit FROM customers ORDER BY id") == [7, 20]
    node("queries.mjs", guard(recipe("Migrations", destructive="allow")).dsn, "rollback")
    assert db.rows("SELECT to_regclass('refunds'), count(*) FROM knex_migrations") == [(None, 0)]


def test_drizzle_kit_pulls_pushes_and_migrates(db, guard, tool, node_modules, tmp_path):
    def drizzle(proxy, command, out, *flags):
        settings = {"dialect": "postgresql", "schema": "pulled/schema.ts", "out": out}
        config = json.dumps({**settings, "dbCredentials": {"url": proxy.dsn}})
        (tmp_path / "drizzle.config.ts").write_text(f"export default {config}")
        tool("stacks-node/node_modules/drizzle-kit/bin.cjs", command, *flags)
        assert proxy.metric("pgguard_refusals_total") == 0

    drizzle(guard(recipe("drizzle-kit")), "pull", "pulled")
    schema = tmp_path / "pulled" / "schema.ts"
    assert 'pgTable("customers"' in schema.read_text()
    schema.write_text(schema.read_text() + DRIZZLE_TABLE)
    migrating = guard(recipe("Migrations"))
    drizzle(migrating, "push", "pulled")
    assert db.rows("SELECT customer FROM notes") == []
    schema.write_text(schema.read_text().replace(DRIZZLE_TABLE, ""))
    with suppress(AssertionError):  # whether or not its exit status tells of the refusal
        drizzle(migrating, "push", "pulled", "--force")
    assert migrating.metric("pgguard_refusals_total", rule="approval_required") == 1
    assert db.rows("SELECT customer FROM notes") == []
    schema.write_text(schema.read_text() + DRIZZLE_TABLE)
    migrating = guard(recipe("Migrations"))
    db.execute("DROP TABLE notes, customers")
    for command in "generate", "migrate":
        drizzle(migrating, command, "migrations")
    assert db.rows("SELECT customer FROM notes") == []
    assert db.value("SELECT count(*) FROM drizzle.__drizzle_migrations") == 1
