import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { MongoClient } from "mongodb";
import { connect } from "../../client/index.ts";
import { startMongo } from "./mongo.ts";
import { freePort, runMuster, spawnMuster, tempDir } from "./process.ts";
import { startReplicaSet } from "./replica-set.ts";
import { newLink, newLoopbackAddress, SLOW } from "./shaped-link.ts";

/** The hosts of the replica sets that `startPair` has made. */
const replicaSets = new Set();
const hostsIn = (uri) => uri.split("/")[2];

/** One server; or, under MUSTER_TEST_CLUSTER, two that stand in for one, unless the test brings its own MongoDB. */
export function startServer(options = {}) {
  const { mongoUri, sibling } = options;
  const paired = process.env.MUSTER_TEST_CLUSTER && !sibling && (!mongoUri || replicaSets.has(hostsIn(mongoUri)));
  return paired ? startPair(options) : startOne(options);
}

/**
 * Hosts get one server (`url`, `port`, `process`), and controllers the other (`admin`, `cli`, `controllerUrl`,
 * `httpPort`, `dataDir`). Both advertise only the first, so no join string and no learnt list leads a host to the second.
 */
export async function startPair({ args = [], env = {}, mongoUri = undefined }) {
  const mongo = mongoUri ? undefined : await startReplicaSet();
  mongoUri ??= mongo.uri;
  replicaSets.add(hostsIn(mongoUri));
  const forHosts = await startOne({ args, env, mongoUri });
  const pointing = { ...env, MUSTER_ADVERTISE: `127.0.0.1:${forHosts.port}` };
  const forControllers = await startOne({ args, env: pointing, sibling: forHosts });
  const both = (act) => Promise.all([forHosts, forControllers].map(act));
  return {
    ...forControllers,
    url: forHosts.url,
    port: forHosts.port,
    get admin() {
      return forControllers.admin;
    },
    get process() {
      return forHosts.process;
    },
    start: (extraArgs = args) => both((server) => server.start(extraArgs)),
    stop: async (signal = "SIGTERM") => (await both((server) => server.stop(signal)))[0],
    dispose: () => both((server) => server.dispose()).then(mongo?.stop),
  };
}

/** Moves a server to another address, and puts a slow link to it where every client will look for it. */
async function behindSlowLink(...ports: number[]) {
  const [link, host] = [newLink(SLOW), newLoopbackAddress()];
  for (const port of ports) await link.listen({ host, port }, { port });
  return { env: { MUSTER_LISTEN: host, MUSTER_ADVERTISE: `127.0.0.1:${ports[0]}` }, close: link.close };
}

/** A real `muster server` on a real MongoDB: its own, unless `mongoUri` names one. With a `sibling` it joins that
 * server's cluster. It keeps its ports across restarts. */
async function startOne({ args = [], env = {}, mongoUri = undefined, sibling = undefined } = {}) {
  mongoUri ??= sibling?.mongoUri;
  const mongo = mongoUri ? undefined : await startMongo();
  const uri = mongoUri ?? mongo.uri;
  const dataDir = tempDir();
  if (sibling) copyFileSync(join(sibling.dataDir, "ca-key.pem"), join(dataDir, "ca-key.pem"));
  const [port, httpPort] = [await freePort(), await freePort()];
  const slow = process.env.MUSTER_TEST_SLOW_LINK ? await behindSlowLink(port, httpPort) : undefined;
  const profilePath = join(dataDir, slow ? "slow.json" : "admin.json");
  const mongoClient = new MongoClient(uri);
  const server = {
    dataDir,
    port,
    httpPort,
    profilePath,
    mongoUri: uri,
    url: `mqtts://127.0.0.1:${port}`,
    controllerUrl: `mqtts://127.0.0.1:${port}`,
    db: mongoClient.db(),
    ca: "",
    admin: undefined,
    process: undefined,
    async start(extraArgs = args) {
      const place = ["--data-dir", dataDir, "--port", `${port}`, "--http-port", `${httpPort}`, "--mongodb-uri", uri];
      server.process = spawnMuster(["server", ...place, ...extraArgs], { env: { ...slow?.env, ...env } });
      await server.process.waitFor("is ready");
      server.ca = readFileSync(join(dataDir, "ca.pem"), "utf8");
      if (slow) {
        const admin = JSON.parse(readFileSync(join(dataDir, "admin.json"), "utf8"));
        writeFileSync(profilePath, JSON.stringify({ ...admin, urls: [server.url] }), { mode: 0o600 });
      }
      await server.admin?.close();
      server.admin = await connect(profilePath);
    },
    stop: (signal = "SIGTERM") => server.process.stop(signal),
    /** Runs a controller's command against this server. */
    cli: (...words) => runMuster([...words, "--profile", profilePath]),
    async dispose() {
      await server.admin?.close();
      await server.stop("SIGKILL");
      slow?.close();
      await mongoClient.close();
      await mongo?.stop();
    },
  };
  await server.start();
  return server;
}

/** Another, empty database on the same MongoDB as this server's. */
export function anotherDatabase(server) {
  return `${server.mongoUri}_${Math.random().toString(36).slice(2, 8)}`;
}
