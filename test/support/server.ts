import { copyFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { MongoClient } from "mongodb";
import { connect } from "../../client/index.ts";
import { startMongo } from "./mongo.ts";
import { freePort, runMuster, spawnMuster, tempDir } from "./process.ts";

/** A real `muster server` on a real MongoDB: its own, unless `mongoUri` names one. With a `sibling` it joins that
 * server's cluster. It keeps its ports across restarts. */
export async function startServer({ args = [], env = {}, mongoUri = undefined, sibling = undefined } = {}) {
  mongoUri ??= sibling?.mongoUri;
  const mongo = mongoUri ? undefined : await startMongo();
  const uri = mongoUri ?? mongo.uri;
  const dataDir = tempDir();
  if (sibling) copyFileSync(join(sibling.dataDir, "ca-key.pem"), join(dataDir, "ca-key.pem"));
  const [port, httpPort] = [await freePort(), await freePort()];
  const profilePath = join(dataDir, "admin.json");
  const mongoClient = new MongoClient(uri);
  const server = {
    dataDir,
    port,
    httpPort,
    profilePath,
    mongoUri: uri,
    url: `mqtts://127.0.0.1:${port}`,
    db: mongoClient.db(),
    ca: "",
    admin: undefined,
    process: undefined,
    async start(extraArgs = args) {
      const place = ["--data-dir", dataDir, "--port", `${port}`, "--http-port", `${httpPort}`, "--mongodb-uri", uri];
      server.process = spawnMuster(["server", ...place, ...extraArgs], { env });
      await server.process.waitFor("is ready");
      server.ca = readFileSync(join(dataDir, "ca.pem"), "utf8");
      await server.admin?.close();
      server.admin = await connect(profilePath);
    },
    stop: (signal = "SIGTERM") => server.process.stop(signal),
    /** Runs a controller's command against this server. */
    cli: (...words) => runMuster([...words, "--profile", profilePath]),
    async dispose() {
      await server.admin?.close();
      await server.stop("SIGKILL");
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
