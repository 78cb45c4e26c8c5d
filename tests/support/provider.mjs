// npm's oidc-provider, with a client for each tenant's agent and one for the console.
// The arguments are the package.json beside which it is installed, a port, and the console's URL.
// A line on standard input replaces the signing key, and is answered when that is done.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";

const [packages, port, consoleUrl] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(packages).resolve("oidc-provider"));

const GROUPS = { dana: ["oncall"] };
const agent = (client_id) => ({
  client_id,
  client_secret: "secret",
  grant_types: ["client_credentials"],
  response_types: [],
});

function newProvider() {
  const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  return new Provider(`http://127.0.0.1:${port}`, {
    jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: randomUUID() }] },
    cookies: { keys: [randomUUID()] },
    clients: [
      agent("acme"),
      agent("globex"),
      { client_id: "console", client_secret: "a secret: 100%", redirect_uris: [`${consoleUrl}/oidc-callback`] },
    ],
    pkce: { required: () => true },
    claims: { openid: ["sub"], email: ["email", "email_verified"], groups: ["groups"] },
    findAccount: (_, sub) => ({
      accountId: sub,
      claims: () => ({
        sub,
        email: `${sub.replace("fake-", "")}@example.com`,
        email_verified: !sub.startsWith("fake-"),
        groups: GROUPS[sub] ?? [],
      }),
    }),
    extraTokenClaims: (_, token) => ({ role: "agent", tenant: token.clientId }),
    features: {
      devInteractions: { enabled: false },
      clientCredentials: { enabled: true },
      resourceIndicators: {
        getResourceServerInfo: () => ({ scope: "", audience: "pgguard", accessTokenFormat: "jwt" }),
      },
    },
  });
}

// Its own sign-in page would load a font from the internet.
async function interact(request, response) {
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><label>Name <input name="name"></label><button>Go on</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("name");
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, accountId ? result : { error: "access_denied" });
}

let provider = newProvider();
const server = createServer((request, response) =>
  (request.url.startsWith("/interaction/") ? interact : provider.callback())(request, response),
);
server.listen(port, "127.0.0.1", () => console.log("ready"));
for await (const _ of createInterface(process.stdin)) {
  provider = newProvider();
  console.log("ready");
}
process.exit();
