// The reference at /docs and /redoc. Their viewers are handed the schema, since they could not ask for the token.

import { $, say } from "./dom.js";
import { ROOT, credentials, json } from "./server.js";
import { onSignIn, showSignIn } from "./signin.js";

const RETRY_MS = 2000;

function swagger(spec) {
  window.SwaggerUIBundle({
    spec,
    domNode: $("reference"),
    deepLinking: true,
    showMutatedRequest: false, // or the token would stand on the screen, in the curl command
    requestInterceptor: (request) => ({ ...request, headers: { ...request.headers, ...credentials() } }),
  });
}

const redoc = (spec) => window.Redoc.init(spec, {}, $("reference"));

async function open() {
  try {
    // The server cannot know of a prefix that a proxy has stripped.
    const spec = { ...(await json("openapi.json")), servers: [{ url: ROOT }] };
    $("gate").hidden = true;
    (window.Redoc ? redoc : swagger)(spec);
  } catch (error) {
    showSignIn(error.locked && error);
    say("error", error.locked ? "" : `${error.message} The page keeps trying.`);
    if (!error.locked) setTimeout(open, RETRY_MS);
  }
}

onSignIn(open);
open();
