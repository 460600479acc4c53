import { connect } from "../../../client/index.ts";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

/** One more server beside this one, for one test. */
export async function siblingOf(t, server, options = {}) {
  const sibling = await startServer({ sibling: server, ...options });
  t.teardown(() => sibling.dispose());
  return sibling;
}

/** A sibling whose only way to the database is through `relay`. */
export async function relayedSiblingOf(t, server) {
  const relay = await startMongoRelay(server.mongoUri);
  t.teardown(() => relay.close());
  return { relay, server: await siblingOf(t, server, { mongoUri: `${relay.uri}?directConnection=true` }) };
}

/** A controller that is given the address of these servers alone. */
export async function controllerOf(t, ...servers) {
  const controller = await connect({ ...servers[0].admin.profile, urls: servers.map(({ url }) => url) });
  t.teardown(() => controller.close());
  return controller;
}

/** Waits until each of the servers lists all of them. */
export function untilAllListed(...servers) {
  const knowsAll = async ({ admin }) => {
    const { urls } = await admin.request("server/info", {}, { retryMs: 30_000 });
    return servers.every(({ url }) => urls.includes(url));
  };
  return Promise.all(servers.map((server) => until(() => knowsAll(server))));
}

/** The address of the server through which a host is online. */
export async function serverUrlOf({ db }, hostId) {
  const host = await db.collection("hosts").findOne({ _id: hostId, "state.presence": "online" });
  return host ? (await db.collection("servers").findOne({ _id: host.server_id }))?.urls[0] : undefined;
}

/** For `newLab`: a server whose join strings name it alone. */
export function joinedOnlyBy(server, asked = server) {
  const request = async (operation, ...rest) => {
    const result = await asked.admin.request(operation, ...rest);
    if (operation !== "tokens/create") return result;
    return { ...result, join: result.join.replace(/\/\/[^/]+/, `//127.0.0.1:${server.port}`) };
  };
  return { admin: { request, logs: (...words) => asked.admin.logs(...words) } };
}
