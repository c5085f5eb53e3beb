// Requests, and the token that they carry. It is kept for this tab alone, and never in the address.

// Taken from this file's own address, so that it holds any prefix of a proxy or a mount.
export const ROOT = new URL("..", import.meta.url).href.replace(/\/$/, "");

const GIVE_UP_MS = 30_000;
const TOKEN_KEY = `cutline token ${ROOT}`;

// A browser may forbid storage. The token then lasts until the page is left.
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export let token = stored((storage) => storage.getItem(TOKEN_KEY)) ?? "";

export function setToken(value) {
  token = value;
  stored((storage) => storage.setItem(TOKEN_KEY, value));
}

export const credentials = () => (token ? { Authorization: `Bearer ${token}` } : {});

// `status` is 0 when no answer came.
export class Failure extends Error {
  constructor(message, status = 0, challenge = null) {
    super(message);
    this.status = status;
    this.onlyDevices = challenge === 'Bearer realm="devices"'; // the server has no operator's token
  }

  // The token is missing, wrong or a device's.
  get locked() {
    return [401, 403].includes(this.status);
  }

  // The server understood the question, and would give the same answer again.
  get refusal() {
    return [409, 422].includes(this.status);
  }
}

function messageOf(body, status) {
  const plain = `The server answered with the status ${status}.`;
  try {
    return JSON.parse(body).message ?? plain;
  } catch {
    return plain; // a proxy's own error page
  }
}

export async function request(path, method = "GET") {
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), GIVE_UP_MS);
  let response, body;
  try {
    const options = { method, headers: credentials(), signal: limit.signal, cache: "no-store" };
    response = await fetch(`${ROOT}/${path}`, options);
    body = await response.text();
  } catch {
    throw new Failure("The server does not answer.");
  } finally {
    clearTimeout(timer);
  }
  if (response.ok) return body;
  throw new Failure(messageOf(body, response.status), response.status, response.headers.get("www-authenticate"));
}

export const json = async (path, query) =>
  JSON.parse(await request(query ? `${path}?${new URLSearchParams(query)}` : path));

export const modelPath = (name) => `models/${encodeURIComponent(name)}`;
