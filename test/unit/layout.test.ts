import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { dirname, join, relative } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import test from "ava";
import { spawnMuster, tempDir } from "../support/process.ts";

const ROOT = fileURLToPath(new URL("../..", import.meta.url));
const MAY_IMPORT = {
  schemas: [],
  system: ["schemas"],
  broker: ["schemas", "system"],
  "control-plane": ["schemas", "system"],
  client: ["schemas", "system"],
  agent: ["schemas", "system", "client"],
  cli: ["schemas", "system", "client", "agent", "broker", "control-plane"],
};

/** Each import in a folder's source, with the folder of ours or the package that it leads to. */
function importsOf(folder) {
  const files = readdirSync(join(ROOT, folder), { recursive: true }).filter((name) => /\.tsx?$/.test(name));
  return files.flatMap((name) => {
    const file = join(ROOT, folder, name);
    return [...readFileSync(file, "utf8").matchAll(/(?:\bfrom |^import |\bimport\()"([^"\s]+)"/gm)].map(([, target]) =>
      target.startsWith(".")
        ? { name, ours: relative(ROOT, join(dirname(file), target)).split("/")[0] }
        : { name, library: target },
    );
  });
}

for (const [folder, allowed] of Object.entries(MAY_IMPORT)) {
  test(`${folder}/ imports only ${["itself", ...allowed].join(", ")}`, (t) => {
    const ours = importsOf(folder).filter(({ ours }) => ours);
    t.not(ours.length, 0);
    t.deepEqual(
      ours.filter(({ ours }) => ours !== folder && !allowed.includes(ours)),
      [],
    );
  });
}

test("schemas/ does no I/O, and broker/ knows no MongoDB", (t) => {
  t.deepEqual(
    importsOf("schemas").filter(({ library }) => library && library !== "zod"),
    [],
  );
  t.deepEqual(
    importsOf("broker").filter(({ library }) => library?.includes("mongo")),
    [],
  );
});

test("muster agent loads no server code", async (t) => {
  const folder = tempDir();
  const [hooks, preload, log] = ["hooks.mjs", "preload.mjs", "loaded.txt"].map((name) => join(folder, name));
  writeFileSync(
    hooks,
    `import { appendFileSync } from "node:fs";
     export function load(url, context, next) {
       appendFileSync(${JSON.stringify(log)}, url + "\\n");
       return next(url, context);
     }`,
  );
  writeFileSync(preload, `import { register } from "node:module"; register("${pathToFileURL(hooks)}");`);
  const hangsUp = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
  t.teardown(() => hangsUp.close());
  await once(hangsUp, "listening");
  const joinString = `muster://127.0.0.1:${hangsUp.address().port}/${"0".repeat(64)}`;
  const agent = spawnMuster(["agent", "--simulated", "--state-dir", join(folder, "state"), "--join", joinString], {
    env: { NODE_OPTIONS: `--import=${pathToFileURL(preload)}` },
  });
  await agent.waitFor("Cannot reach");
  await agent.stop();
  const loaded = readFileSync(log, "utf8").split("\n");
  t.true(loaded.some((url) => url.endsWith("dist/client/connection.js")));
  const serverCode =
    /dist\/(broker|control-plane|cli\/server\/(?!command))|node_modules\/(aedes|mongodb|hono|@peculiar)/;
  t.deepEqual(
    loaded.filter((url) => serverCode.test(url)),
    [],
  );
});
