// Kysely's migrator, which stamps its record of each migration. Argument: the DSN.
import { Kysely, Migrator, PostgresDialect, sql } from "kysely";
import pg from "pg";

const db = new Kysely({ dialect: new PostgresDialect({ pool: new pg.Pool({ connectionString: process.argv[2] }) }) });
const up = async (db) => {
  await db.schema.alterTable("customers").addColumn("cents", "integer").execute();
  await db.updateTable("customers").set({ cents: sql`credit * 100` }).execute();
  await db.schema.alterTable("customers").dropColumn("credit").execute();
};
const migrator = new Migrator({ db, provider: { getMigrations: async () => ({ "1_cents": { up } }) } });
const { error } = await migrator.migrateToLatest();
await db.destroy();
console.log(JSON.stringify(error?.message ?? "committed"));
