// Uses the manual's recipe. With a port it serves HTTP, and otherwise MCP.
import http from "node:http";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";
import { middleware, tool, transaction } from "./recipe.mjs";

const note = (text) =>
  transaction(async (query) => {
    await query("savepoint s");
    await query("select note('undone ' || $1)", [text]);
    await query("rollback to s");
    await query("select note($1)", [text]);
  });
const read = () => transaction((query) => query("table notes"));

if (process.argv[2]) {
  const route = (request, response) => async () => {
    await (request.url === "/read" ? read() : note(request.url.split("/").at(-1)));
    response.end("done");
  };
  const serve = (request, response) => middleware(request, response, route(request, response));
  http.createServer(serve).listen(process.argv[2], "127.0.0.1");
} else {
  const server = new McpServer({ name: "notes", version: "1" });
  const handler = async ({ text }) => {
    await note(text);
    return { content: [] };
  };
  server.registerTool("note", { inputSchema: { text: z.string() } }, tool(handler));
  await server.connect(new StdioServerTransport());
}
