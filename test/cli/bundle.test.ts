import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { deserialize } from "node:v8";
import test from "ava";
import { finished, MAIN, runMuster, spawnProgram, tempDir } from "../support/process.ts";
import { newLab } from "../support/real-host.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);

/** The packages in the parts that a command loads, going by the code that it leaves compiled. */
async function packagesLoadedBy(t, line) {
  const env = { MUSTER_PROFILE: server.profilePath, XDG_CACHE_HOME: tempDir() };
  t.like(await runMuster(line.split(" "), { env }), { code: 0 });
  const folder = join(env.XDG_CACHE_HOME, "muster/code");
  const parts = deserialize(readFileSync(join(folder, readdirSync(folder)[0])));
  const code = [...parts.keys()].map((part) => readFileSync(join(MAIN, "../../command", part), "utf8")).join("\n");
  return [...new Set(code.match(/(?<=^\/\/! source: node_modules\/)[^/]+/gm))];
}

test("everyday commands load none of the large libraries", async (t) => {
  await newLab(t, server);
  const lines = ["devices list", "status", "reserve board -- true", "run exec --device board -- true"];
  for (const line of [...lines, "console board --until ."]) {
    const packages = await packagesLoadedBy(t, line);
    t.true(packages.includes("commander"), line);
    for (const large of ["zod", "mongodb", "xstate", "yaml"]) t.false(packages.includes(large), `${line}: ${large}`);
  }
});

test("a bug's stack says which frames are a library's, and which Muster's", async (t) => {
  const fault = 'data:text/javascript,String.prototype.padEnd = () => { throw new TypeError("planted") }';
  const flags = ["--stack-trace-limit=50", `--import=${fault}`];
  const { stderr } = await finished(spawnProgram(process.execPath, [...flags, MAIN, "--help"]));
  t.regex(
    stderr,
    /TypeError: planted\n.*\n.* in node_modules\/commander\/lib\/help\.js\n[\s\S]* in cli\/program\.ts\n/,
  );
});
