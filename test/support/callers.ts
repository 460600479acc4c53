// Keys, sessions and HTTP as an outside program would use them.
import { asController, random } from "./raw-client.ts";

export const httpUrl = (server, path) => `http://127.0.0.1:${server.httpPort}${path}`;
export const bearer = ({ key_id, host_id, secret }) => ({ authorization: `Bearer ${key_id ?? host_id}.${secret}` });

/** Resolves with the new key's profile. */
export async function newKey(server, role, pools?) {
  return (await server.admin.request("keys/create", { name: `${role}-${random(4)}`, role, pools })).profile;
}

/** On a loaded machine, the server can close an idle connection just as it is used again. */
const NO_REUSE = { connection: "close" };

/** An operation over HTTP. The reply has the shape of one over MQTT, and the status. */
export async function post(server, credential, operation, fields = {}) {
  const headers = { ...NO_REUSE, ...(credential && bearer(credential)) };
  const request = { method: "POST", headers, body: JSON.stringify(fields) };
  const response = await fetch(httpUrl(server, `/v1/${operation}`), request);
  const { ok, status } = response;
  return ok ? { ok, status, result: await response.json() } : { ok, status, ...(await response.json()) };
}

export const loginCodeIn = (link) => /#login=(\S+)/.exec(link)[1];
export const logIn = (server, code) =>
  fetch(httpUrl(server, "/login"), { method: "POST", headers: NO_REUSE, body: JSON.stringify({ code }) });

export async function newSession(server, key) {
  const { result } = await post(server, key, "dashboard/link");
  return (await logIn(server, loginCodeIn(result.path))).json();
}

export const overWebSocket = (server) => ({ ...server, url: `wss://127.0.0.1:${server.httpPort}/mqtt` });

export const asKey = (server, { key_id, secret }) =>
  asController(server, { clientId: `${key_id}-${random(4)}`, username: key_id, password: secret });
