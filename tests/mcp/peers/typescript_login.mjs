// Logs in through the official TypeScript SDK, 1.x or 2.x, calls `enter` and prints the answer.
// It is read from stdin, so that its imports resolve in the working directory.
const [major, url, doorToken, resource] = process.argv.slice(2);
const load = (one) =>
  import(major === "2" ? "@modelcontextprotocol/client" : `@modelcontextprotocol/sdk/${one}.js`);
const { Client } = await load("client/index");
const { StreamableHTTPClientTransport } = await load("client/streamableHttp");

const kept = {};
const redirectUrl = "http://127.0.0.1:1/callback";
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "test", redirect_uris: [redirectUrl] },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  redirectToAuthorization: async (page) => {
    const back = (await fetch(page, { redirect: "manual" })).headers.get("location");
    kept.code = new URL(back).searchParams.get("code");
  },
  ...(resource && { validateResourceURL: async () => new URL(resource) }),
};
const requestInit = { headers: { "Statewatch-Token": doorToken } };
const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider, requestInit });
const client = () => new Client({ name: "test", version: "1" });

const first = transport();
await client()
  .connect(first)
  .catch((error) => {
    if (!kept.code) throw error;
  });
await first.finishAuth(kept.code);

const loggedIn = client();
await loggedIn.connect(transport());
console.log((await loggedIn.callTool({ name: "enter", arguments: {} })).content[0].text);
await loggedIn.close();
