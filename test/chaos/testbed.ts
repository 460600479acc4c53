// What the faults act on: a replica set, servers behind relays, and processes full of agents.
import { renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { MongoClient } from "mongodb";
import { FAKE_TIME } from "../support/faketime.ts";
import { startMongo } from "../support/mongo.ts";
import { spawnProgram, tempDir } from "../support/process.ts";
import { times } from "../support/raw-client.ts";
import { startServer } from "../support/server.ts";
import { newLink, SLOW } from "../support/shaped-link.ts";
import { fakeMachine } from "../support/sysfs.ts";
import { writeAgentConfig } from "./actions.ts";
import { startDatabase } from "./database.ts";
import { newDisk } from "./disk.ts";
import { eventually, note } from "./history.ts";
import { socksPort, startRelay } from "./relay.ts";
import { seededRandom } from "./seeded-random.ts";

const GROUPS = 3;
export const HEARTBEAT_MS = 2000;
const AGENTS = fileURLToPath(new URL("agents.js", import.meta.url));

/** A wall clock for one process, which follows it within a second. */
function newClock() {
  const file = join(tempDir(), "offset");
  function set(seconds: number) {
    writeFileSync(`${file}.new`, `${seconds < 0 ? "" : "+"}${seconds}\n`);
    renameSync(`${file}.new`, file);
  }
  set(0);
  const env = {
    FAKETIME_TIMESTAMP_FILE: file,
    FAKETIME_CACHE_DURATION: "1",
    NO_FAKE_STAT: "1",
  };
  return { set, env: { ...FAKE_TIME, ...env } };
}

/** Notes it in the history if the program ends other than by a fault. */
function watchForCrash(program, name: string) {
  void program.exited.then(() => {
    // What libfaketime leaves after a kill would stop the next process that gets this id.
    for (const file of ["faketime_shm", "sem.faketime_sem"])
      rmSync(`/dev/shm/${file}_${program.child.pid}`, { force: true });
    if (program.child.signalCode !== "SIGKILL") note({ op: "crash", name, message: program.stderr().slice(-2000) });
  });
}

async function startNode(seed: number, name: string, mongo, sibling) {
  const clock = newClock();
  const front = await startRelay(seededRandom(seed, `${name} front`), () => server.port);
  const back = await startRelay(seededRandom(seed, `${name} back`), (client) =>
    socksPort(client).then(mongo.directPort),
  );
  const server = await startServer({
    sibling,
    mongoUri: mongo.members ? `${mongo.uri}?proxyHost=127.0.0.1&proxyPort=${back.port}` : mongo.uri,
    args: ["--advertise", `127.0.0.1:${front.port}`, "--heartbeat-seconds", `${HEARTBEAT_MS / 1000}`],
    env: clock.env,
  });
  watchForCrash(server.process, name);
  return {
    name,
    server,
    clock,
    /** The relay from hosts and controllers, and the one to the database. */
    front,
    back,
    frontUrl: `mqtts://127.0.0.1:${front.port}`,
    signal: (signal) => server.process.child.kill(signal),
    kill: () => server.stop("SIGKILL"),
    /** A server that finds no database as it starts says so and ends. Like systemd, this tries again. */
    async start() {
      const failed = () => server.stop("SIGKILL").then(() => false);
      await eventually(`${name} starts`, () => server.start().then(() => true, failed));
      watchForCrash(server.process, name);
    },
  };
}

async function startGroup(name: string, folder: string, nodes, shape = {}) {
  const [link, disk, detours] = [newLink(shape), newDisk(), {}];
  for (const { front } of nodes) detours[front.port] = await link.listen({ host: "127.0.0.1", port: front.port });
  const args = ["--trace-warnings", "--import=tsx", AGENTS, folder, disk.path, JSON.stringify(detours)];
  const clock = newClock();
  const env = { ...fakeMachine().env, ...clock.env, MUSTER_HARDWARE_ROOT: tempDir(), HOME: folder };
  const lines: string[] = [];
  let program: ReturnType<typeof spawnProgram>;
  const group = {
    name,
    clock,
    link,
    disk,
    start() {
      program = spawnProgram(process.execPath, args, { env, stdio: "pipe" });
      program.child.stdin.on("error", () => {}).write(lines.join(""));
      // A kill can cut the last line short.
      const entries = createInterface(program.child.stdout);
      entries.on("line", (line) => /"ended".*\}$/.test(line) && note({ ...JSON.parse(line), group: name }));
      watchForCrash(program, name);
    },
    add(hostName: string, joinString: string) {
      lines.push(`${hostName} ${joinString}\n`);
      program.child.stdin.write(lines.at(-1));
    },
    signal: (signal) => program.child.kill(signal),
    kill: () => program.stop("SIGKILL"),
    output: () => program.stderr(),
  };
  group.start();
  return group;
}

/** Several servers share a replica set of three. A single one has a standalone MongoDB. */
export async function startTestbed(seed: number, { servers = 3, devicesEach = 2 } = {}) {
  const mongo = await (servers > 1 ? startDatabase() : startMongo());
  const first = await startNode(seed, "server 1", mongo, undefined);
  const others = Array.from({ length: servers - 1 }, (_, index) =>
    startNode(seed, `server ${index + 2}`, mongo, first.server),
  );
  const nodes = [first, ...(await Promise.all(others))];
  const folder = tempDir();
  writeAgentConfig(folder, devicesEach);
  const groups = await times(GROUPS, (index) => startGroup(`agents ${index + 1}`, folder, nodes));
  const spareGroups = {
    "lapsed lease": await startGroup("an agent to freeze", folder, nodes),
    "large output": await startGroup("an agent to cut off", folder, nodes, SLOW),
    "forgotten flow": await startGroup("an agent behind a NAT", folder, nodes, SLOW),
  };
  const allGroups = [...groups, ...Object.values(spareGroups)];
  const client = new MongoClient(mongo.uri, { readConcern: { level: "majority" }, socketTimeoutMS: 10_000 });
  return {
    seed,
    mongo,
    nodes,
    groups,
    /** Each is for the scenario of that name to strike. No fault does. */
    spareGroups,
    allGroups,
    devicesEach,
    folder,
    profile: first.server.admin.profile,
    db: client.db(),
    async stop() {
      await Promise.all([
        client.close(),
        ...allGroups.map((group) => group.kill()),
        ...nodes.map(({ server }) => server.dispose()),
      ]);
      for (const relay of nodes.flatMap(({ front, back }) => [front, back])) relay.close();
      for (const { link } of allGroups) link.close();
      await mongo.stop();
    },
  };
}
