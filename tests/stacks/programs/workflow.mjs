// n8n's Postgres node, given what the workflow engine would give it.
// Arguments: the DSN, and a JSON list of runs, each with the node's parameters and its input items.
import { createRequire } from "node:module";

const { PostgresV2 } = createRequire(import.meta.url)("n8n-nodes-base/dist/nodes/Postgres/v2/PostgresV2.node.js");
const [dsn, runs] = process.argv.slice(2);
const url = new URL(dsn);
const credentials = {
  host: url.hostname,
  port: Number(url.port),
  database: url.pathname.slice(1),
  user: url.username,
  password: url.password,
};

function execute({ items = [{}], ...given }) {
  const parameters = { resource: "database", operation: "executeQuery", options: {}, ...given };
  const fill = (text, index) => text.replace(/{{ \$json\.(\w+) }}/g, (_, field) => items[index][field]);
  return new PostgresV2({}).execute.call({
    getInputData: () => items.map((json) => ({ json })),
    getNode: () => ({ name: "Postgres", type: "n8n-nodes-base.postgres", typeVersion: 2.7, parameters }),
    getNodeParameter(path, index, fallback) {
      const value = path.split(".").reduce((parent, name) => parent?.[name], parameters) ?? fallback;
      return typeof value === "string" ? fill(value, index) : value;
    },
    getCredentials: async () => credentials,
    continueOnFail: () => false,
    addExecutionHints() {},
    logger: { debug() {}, error() {} },
    helpers: { constructExecutionMetaData: (rows) => rows },
  });
}

const seen = [];
for (const run of JSON.parse(runs)) {
  seen.push(await execute(run).then(([rows]) => rows.map((row) => row.json), (error) => error.message));
}
// The node keeps its pool for the next execution.
process.stdout.write(JSON.stringify(seen), () => process.exit());
