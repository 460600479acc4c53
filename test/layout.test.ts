import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { dirname, join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import test from "ava";
import { SHIPPED_MAIN, spawnProgram, tempDir } from "./support/process.ts";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const MAY_IMPORT = {
  schemas: [],
  system: ["schemas"],
  broker: ["schemas", "system"],
  "control-plane": ["schemas", "system"],
  client: ["schemas", "system"],
  agent: ["schemas", "system", "client"],
  dashboard: ["schemas", "system", "client"],
  cli: ["schemas", "system", "client", "agent", "broker", "control-plane"],
};

/** Each import in a folder's source, types included, with the file of ours or the package that it leads to. */
function importsOf(folder) {
  const files = readdirSync(join(ROOT, folder), { recursive: true }).filter((name) => /\.tsx?$/.test(name));
  return files.flatMap((name) => {
    const file = join(folder, name);
    const text = readFileSync(join(ROOT, file), "utf8");
    return [...text.matchAll(/(?:\bfrom |^import |\bimport\()"([^"\s]+)"/gm)].map(([, name]) => {
      const target = name.startsWith(".") ? join(dirname(file), name) : undefined;
      return target ? { file, target, ours: target.split("/")[0] } : { file, library: name };
    });
  });
}

/** One ring for each import that closes one. Each edge is a pair of names, from and to. */
function ringsIn(edges) {
  const rings = [];
  const done = new Set();
  function visit(path) {
    const here = path.at(-1);
    for (const next of new Set(edges.filter(([from, to]) => from === here && to !== here).map(([, to]) => to))) {
      if (path.includes(next)) rings.push([...path.slice(path.indexOf(next)), next].join(" > "));
      else if (!done.has(next)) visit([...path, next]);
    }
    done.add(here);
  }
  for (const [from] of edges) if (!done.has(from)) visit([from]);
  return rings;
}

/** The two entries of the deepest common folder that hold these files. Each is a sub-folder or a file. */
function siblingsOf({ file, target }) {
  const [from, to] = [file.split("/"), target.split("/")];
  const depth = from.findIndex((part, index) => part !== to[index]) + 1;
  return [from, to].map((parts) => parts.slice(0, depth).join("/"));
}

test("a ring is found between files, and between folders whose files form none", (t) => {
  const ringsOf = (...pairs) => ringsIn(pairs.map(([file, target]) => siblingsOf({ file, target })));
  t.deepEqual(ringsOf(["a/x", "a/y"], ["a/y", "a/z"], ["a/z", "a/x"]), ["a/x > a/y > a/z > a/x"]);
  t.deepEqual(ringsOf(["a/b/x", "a/c/x"], ["a/c/y", "a/b/y"]), ["a/b > a/c > a/b"]);
  t.deepEqual(ringsOf(["a/x", "a/y"], ["a/x", "a/z"], ["a/y", "a/z"]), []);
});

for (const [folder, allowed] of Object.entries(MAY_IMPORT)) {
  test(`${folder}/ imports only ${["itself", ...allowed].join(", ")}`, (t) => {
    const ours = importsOf(folder).filter(({ ours }) => ours);
    t.not(ours.length, 0);
    t.deepEqual(
      ours.filter(({ ours }) => ours !== folder && !allowed.includes(ours)),
      [],
    );
  });

  test(`no files or sub-folders of ${folder}/ import each other in a ring`, (t) => {
    t.deepEqual(
      ringsIn(
        importsOf(folder)
          .filter(({ ours }) => ours === folder)
          .map(siblingsOf),
      ),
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
  const args = ["agent", "--simulated", "--state-dir", join(folder, "state"), "--join", joinString];
  const agent = spawnProgram(process.execPath, [SHIPPED_MAIN, ...args], {
    env: { NODE_OPTIONS: `--import=${pathToFileURL(preload)}` },
  });
  await agent.waitFor("Cannot reach");
  await agent.stop();
  const loaded = readFileSync(log, "utf8").split("\n");
  t.true(loaded.some((url) => url.endsWith("dist/client/transport/connection.js")));
  const serverCode =
    /dist\/(broker|control-plane|cli\/server\/(?!command))|node_modules\/(aedes|mongodb|hono|@peculiar)/;
  t.deepEqual(
    loaded.filter((url) => serverCode.test(url)),
    [],
  );
});
