// The TypeScript SDK's client. Each line of input is a call, and each line of output its result.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [packages, command, ...args] = process.argv.slice(2);
const require = createRequire(packages);
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
await client.listTools(); // so that it holds each result to the tool's output schema
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await client.callTool(JSON.parse(line))));
}
await client.close();
