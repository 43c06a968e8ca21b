// Runs a statement as a task, through the TypeScript SDK 2.x, and prints the result.
// It is read from stdin, so that its imports resolve in the working directory.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";

const [url, sql] = process.argv.slice(2);
const tasks = new TasksClientExtension();
const client = new Client(
  { name: "test", version: "1" },
  { extensions: [tasks], versionNegotiation: { mode: { pin: "2026-07-28" } } },
);
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const { task } = await tasks.callTool({ name: "work", arguments: { sql } });
console.log(JSON.stringify((await tasks.waitFor(task.taskId, { pollIntervalMs: 20 })).result));
await client.close();
