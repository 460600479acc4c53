// Makes a folder of fixtures with the code in dist/. See test/fixtures/stored/README.md.
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { homedir, hostname, tmpdir } from "node:os";
import { join } from "node:path";
import { gunzipSync } from "node:zlib";
import { BSON } from "mongodb";
import { uploadInput } from "../../client/task-files.ts";
import { fleetOf, newMachine } from "../support/agent.ts";
import { startMongo } from "../support/mongo.ts";
import { until } from "../support/process.ts";
import { awaiting, fileWith, newLab } from "../work/lab.ts";
import { databaseAt, muster, newFile, newFolder, resultsOf, serve, succeeds, textOf } from "./support.ts";

const target = process.argv[2];
if (!target || existsSync(target))
  throw new Error("Name a folder that does not exist. A released fixture never changes.");

const script =
  "import os from 'node:os'; import m from 'node:module'; os.hostname = () => 'fixture'; m.syncBuiltinESMExports();";
const env = { NODE_OPTIONS: `--import=data:text/javascript;base64,${btoa(script)}` };
const bootId = textOf("/proc/sys/kernel/random/boot_id").trim();
const teardowns = [];
const t = { teardown: (step) => teardowns.unshift(step) };
const filesIn = (folder) =>
  readdirSync(folder, { recursive: true })
    .map((name) => join(folder, name))
    .filter((path) => statSync(path).isFile());

async function make() {
  const mongo = await startMongo();
  t.teardown(mongo.stop);
  const place = { dataDir: newFolder(), uri: mongo.uri };
  const { admin, process: server } = await serve(t, place, { env });
  const fleet = fleetOf({ admin });

  const action = {
    name: "copy",
    run: ["sh", "-c", 'echo copying; cp "$0" "$MUSTER_OUT_DIR/copy.bin"', "{files.image}"],
    files: { image: {} },
  };
  const config = { actions: [{ name: "exec", builtin: "exec" }, action] };
  const lab = await newLab(t, { admin }, { env, config });
  await admin.request("hosts/label", { host_id: lab.hostId, set: { site: "north" } });
  const revokedId = await newMachine(t, env).visit("--name", "revoked", "--join", (await fleet.newToken()).join);
  await admin.request("hosts/revoke", { host_id: revokedId });
  await admin.request("keys/create", { name: "ci", role: "runner" });
  await fleet.newToken();

  const image = await uploadInput(admin, fileWith(Buffer.from([0, 1, 2, 254, 255]), "image.bin"));
  const finished = [await lab.run("copy", { files: { image } }), await lab.sh("echo broken >&2; exit 3")];
  const unreported = await lab.start(`echo $$ > ~/pid; ${awaiting("go")}; echo late | tee "$MUSTER_OUT_DIR/late.txt"`);
  await lab.pid();
  const queued = await lab.start("echo waited");

  const list = async (kind) => (await admin.request(`${kind}/list`, {})).items;
  const expected = {
    host_id: lab.hostId,
    hosts: (await list("hosts")).map(({ host_id, name, labels, state }) => ({ host_id, name, labels, state })),
    devices: (await list("devices")).map(({ device_id, host_id, labels }) => ({ device_id, host_id, labels })),
    keys: await list("keys"),
    finished: await Promise.all(
      finished.map(async ({ task }) => ({ task, ...(await resultsOf(admin, task.task_id)) })),
    ),
    unreported: unreported.task_id,
    queued: queued.task_id,
  };
  const backup = newFile();
  await succeeds(muster("backup", backup, place));

  await server.stop();
  lab.touch("go");
  const journal = join("attempts", lab.attemptFolders().at(-1), "journal.jsonl");
  await until(() => textOf(join(lab.stateDir, journal)).includes('"result"'));
  await lab.agent.stop();

  const lines = [];
  for (const collection of await databaseAt(t, place.uri).collections()) {
    const documents = await collection.find({}, { promoteValues: false }).toArray();
    const indexes = await collection.indexes();
    lines.push(BSON.EJSON.stringify({ name: collection.collectionName, indexes, documents }, { relaxed: false }));
  }
  const filter = (path) => !path.endsWith(".lock");
  mkdirSync(target, { recursive: true });
  cpSync(place.dataDir, join(target, "server"), { recursive: true, filter });
  cpSync(lab.stateDir, join(target, "agent"), { recursive: true, filter });
  cpSync(join(lab.home, "agent.yaml"), join(target, "agent.yaml"));
  cpSync(backup, join(target, "fleet.backup"));
  writeFileSync(join(target, "database.jsonl"), `${lines.sort().join("\n")}\n`);
  writeFileSync(join(target, "expected.json"), `${JSON.stringify(expected, null, 2)}\n`);
  const journalPath = join(target, "agent", journal);
  if (bootId) writeFileSync(journalPath, textOf(journalPath).replaceAll(bootId, "an-earlier-boot"));
}

function refuseTracesOfThisMachine() {
  const traces = [`${tmpdir()}/`, `${homedir()}/`, process.cwd(), `"${hostname()}"`, `${hostname()}\0`, bootId];
  for (const path of filesIn(target)) {
    const bytes = readFileSync(path);
    const content = path.endsWith(".backup") ? gunzipSync(bytes.subarray(bytes.indexOf("\n") + 1)) : bytes;
    const trace = traces.find((text) => text && content.includes(text));
    if (trace) throw new Error(`${path} holds ${trace}. Remove ${target}, and keep that out.`);
  }
}

try {
  await make();
  refuseTracesOfThisMachine();
} finally {
  for (const step of teardowns) await step();
}
