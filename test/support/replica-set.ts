import { randomUUID } from "node:crypto";
import { MongoClient } from "mongodb";
import { findProgram } from "../../control-plane/mongod/program.ts";
import { cacheDir } from "../../system/user-folders.ts";
import { freePort, spawnProgram, tempDir, until } from "./process.ts";

async function command(port, document) {
  const client = new MongoClient(
    `mongodb://127.0.0.1:${port}/?directConnection=true&serverSelectionTimeoutMS=1000&socketTimeoutMS=15000`,
  );
  try {
    return await client.db("admin").command(document);
  } finally {
    await client.close();
  }
}

async function startMember(program, args, folderFor) {
  const port = await freePort();
  const folder = folderFor(port);
  const log = `${tempDir()}/mongod.log`;
  const member = {
    port,
    process: undefined,
    command: (document) => command(port, document),
    hello: () => command(port, { hello: 1 }).catch(() => undefined),
    /** Also starts it again, on the same data, after it was killed. */
    async start() {
      const place = ["--dbpath", folder, "--logpath", log, "--logappend", "--port", `${port}`];
      const modest = [
        "--wiredTigerCacheSizeGB",
        "0.25",
        "--oplogSize",
        "128",
        "--setParameter",
        "diagnosticDataCollectionEnabled=false",
      ];
      const words = ["--replSet", "test", "--bind_ip", "127.0.0.1", "--nounixsocket", ...place, ...modest, ...args];
      // Linux shares the CPU out by session. In the tests' own busy session, one write can take mongod over 10 s.
      member.process = spawnProgram(program, words, { detached: true });
      await until(member.hello);
    },
  };
  await member.start();
  return member;
}

/**
 * A real replica set on loopback, with a fresh database in the URI. Its elections take about `electionMs`. Given a
 * member's port, `folderFor` gives its data folder, and `publish` the port that the set lists for it.
 */
export async function startReplicaSet({
  members: count = 1,
  electionMs = 3000,
  args = [],
  folderFor = tempDir,
  publish = (port) => port,
} = {}) {
  const program = await findProgram(undefined, { dataDir: tempDir(), cacheDir, report: console.error });
  const members = await Promise.all(Array.from({ length: count }, () => startMember(program.path, args, folderFor)));
  const hosts = await Promise.all(members.map(async ({ port }) => `127.0.0.1:${await publish(port)}`));
  await members[0].command({
    replSetInitiate: {
      _id: "test",
      members: hosts.map((host, _id) => ({ _id, host })),
      settings: { electionTimeoutMillis: electionMs, heartbeatIntervalMillis: 500 },
    },
  });
  const primary = () =>
    until(async () => {
      const hellos = await Promise.all(members.map(({ hello }) => hello()));
      return members[hellos.findIndex((hello) => hello?.isWritablePrimary)];
    }, "a primary");
  await primary();
  return {
    uri: `mongodb://${hosts.join()}/test_${randomUUID().replaceAll("-", "")}`,
    program: program.path,
    members,
    primary,
    stop: () => Promise.all(members.map(({ process }) => process.stop("SIGKILL"))),
  };
}
