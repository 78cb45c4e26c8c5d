// Runs calls from bridged_clients.py on node-postgres and Postgres.js.
// The argument is the package.json beside which they are installed.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

const require = createRequire(process.argv[2]);
const pg = require("pg");
const Cursor = require("pg-cursor");
const copyStreams = require("pg-copy-streams");
const { default: postgres } = await import(require.resolve("postgres"));

const FETCH_SIZE = 7;
const firstColumn = (rows) => rows.map((row) => Object.values(row)[0]);
const copySource = (values) => Readable.from(values.map((value) => `${value}\n`));
const copiedLines = async (stream) => (await text(stream)).split("\n").slice(0, -1);
const outcomes = async (promises) =>
  (await Promise.allSettled(promises)).map(({ reason }) => reason?.code ?? "ok");
const plainCalls = (execute) => ({
  execute,
  begin: () => execute("BEGIN"),
  commit: () => execute("COMMIT"),
  rollback: () => execute("ROLLBACK"),
});

async function nodePg(dsn) {
  const client = new pg.Client(dsn);
  const pool = new pg.Pool({ connectionString: dsn, max: 1 });
  await client.connect();
  const execute = async (sql, ...values) => firstColumn((await client.query(sql, values)).rows);
  return {
    ...plainCalls(execute),
    async execute_many(sql, ...values) {
      for (const value of values) await client.query({ name: "many", text: sql, values: [value] });
    },
    async stream(sql) {
      const cursor = client.query(new Cursor(sql));
      const rows = [];
      for (let page; (page = await cursor.read(FETCH_SIZE)).length; ) rows.push(...page);
      await cursor.close();
      return firstColumn(rows);
    },
    copy_in: (table, ...values) =>
      pipeline(copySource(values), client.query(copyStreams.from(`COPY ${table} FROM STDIN`))),
    copy_out: (table) => copiedLines(client.query(copyStreams.to(`COPY ${table} TO STDOUT`))),
    pool_query: async (sql) => firstColumn((await pool.query(sql)).rows ?? []),
    close: () => Promise.all([client.end(), pool.end()]).then(() => []),
  };
}

async function postgresJs(dsn) {
  const pool = postgres(dsn, { max: 2, onnotice() {} });
  const session = await pool.reserve();
  const query = (on, sql, ...values) => on.unsafe(sql, values, { prepare: true, simple: false });
  const execute = async (sql, ...values) => firstColumn(await query(session, sql, ...values));
  return {
    ...plainCalls(execute),
    async execute_many(sql, ...values) {
      await session.batch(values.map((value) => query(session, sql, value)));
    },
    async stream(sql) {
      const rows = [];
      for await (const page of query(session, sql).cursor(FETCH_SIZE)) rows.push(...page);
      return firstColumn(rows);
    },
    copy_in: async (table, ...values) =>
      pipeline(copySource(values), await session`COPY ${session(table)} FROM STDIN`.writable()),
    copy_out: async (table) =>
      copiedLines(await session`COPY ${session(table)} TO STDOUT`.readable()),
    // Sends every statement before the first is answered, each with a Sync of its own.
    pipeline: (...statements) => outcomes(statements.map((sql) => query(session, sql))),
    // sql.begin, by a caller who ignores errors. A leading "+" asks for a savepoint.
    block: (...statements) =>
      pool.begin(async (inside) => {
        const seen = [];
        for (const sql of statements) {
          const step = sql.startsWith("+")
            ? inside.savepoint((nested) => query(nested, sql.slice(1)))
            : query(inside, sql);
          seen.push(...(await outcomes([step])));
        }
        return seen;
      }),
    close: () => pool.end({ timeout: 0 }),
  };
}

const drivers = { "node-pg": nodePg, "postgres.js": postgresJs };
let client;
for await (const line of createInterface({ input: process.stdin })) {
  const [verb, ...fields] = line.split("\t");
  let reply = ["ok"];
  try {
    if (verb === "connect") client = await drivers[fields[0]](fields[1]);
    else reply.push(...((await client[verb](...fields)) ?? []));
  } catch (error) {
    reply = ["error", error.code ?? "", error.message.replace(/\s/g, " ")];
  }
  console.log(reply.join("\t"));
}
