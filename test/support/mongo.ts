import { randomUUID } from "node:crypto";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import { cacheDir } from "../../cli/options.ts";
import { startPrivateMongod } from "../../control-plane/mongod/index.ts";

export interface TestMongo {
  uri: string;
  stop(): Promise<void>;
}

/** A real MongoDB 8, with a fresh database in the URI. It ends with this process, even a killed one. */
export async function startMongo(): Promise<TestMongo> {
  const server = (await dockerAnswers()) ? await startInContainer() : await startOnThisMachine();
  return { uri: `${server.uri}/test_${randomUUID().replaceAll("-", "")}`, stop: server.stop };
}

async function dockerAnswers(): Promise<boolean> {
  // Testcontainers is slow to load, so it is asked only where there is a sign of an engine.
  const sockets = [
    "/var/run/docker.sock",
    join(homedir(), ".docker/run/docker.sock"),
    join(homedir(), ".docker/desktop/docker.sock"),
    join(process.env.XDG_RUNTIME_DIR ?? "/run", "docker.sock"),
  ];
  if (!process.env.DOCKER_HOST && !sockets.some(existsSync)) return false;
  const { getContainerRuntimeClient } = await import("testcontainers");
  return getContainerRuntimeClient().then(
    () => true,
    () => false,
  );
}

/** Testcontainers' reaper removes the container if this process dies. */
async function startInContainer(): Promise<TestMongo> {
  const { GenericContainer, Wait } = await import("testcontainers");
  const container = await new GenericContainer("mongo:8.0")
    // As in deploy/docker/compose.cluster.yaml.
    .withEnvironment({ GLIBC_TUNABLES: "glibc.pthread.rseq=1" })
    .withExposedPorts(27017)
    .withWaitStrategy(Wait.forLogMessage("Waiting for connections"))
    .start();
  return {
    uri: `mongodb://${container.getHost()}:${container.getMappedPort(27017)}`,
    stop: async () => void (await container.stop()),
  };
}

async function startOnThisMachine(): Promise<TestMongo> {
  const dataDir = mkdtempSync(join(tmpdir(), "muster-mongo-"));
  const removeData = () => rmSync(dataDir, { recursive: true, force: true, maxRetries: 3 });
  process.once("exit", removeData);
  const mongod = await startPrivateMongod({ dataDir, cacheDir, report: console.error, passwordless: true });
  return {
    uri: mongod.uri,
    async stop() {
      await mongod.stop();
      process.off("exit", removeData);
      removeData();
    },
  };
}
