import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import test from "ava";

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

/** The files and packages that these files import, directly or not. */
function reachedFrom(...files) {
  const imports = Object.keys(MAY_IMPORT).flatMap(importsOf);
  const reached = new Set(files);
  for (const from of reached) {
    for (const { file, target, library } of imports) if (file === from) reached.add(target ?? library);
  }
  return [...reached];
}

test("muster agent loads no server code", (t) => {
  const reached = reachedFrom("cli/agent/run.ts");
  t.true(reached.includes("client/transport/connection.ts"));
  t.deepEqual(
    reached.filter((name) => /^(broker|control-plane|cli\/server|aedes|mongodb|hono|@peculiar)/.test(name)),
    [],
  );
});

test("the library, and commands that only talk to a server, load nothing native", (t) => {
  const native = (reached) => reached.filter((name) => /^(koffi|usb|serialport|@serialport)/.test(name));
  t.true(native(reachedFrom("cli/agent/run.ts")).includes("koffi"));
  const local = /^cli\/(agent|server|backup|simulate)\/|^cli\/(main|program|access\/(command|recover))\.ts$/;
  const remote = importsOf("cli").flatMap(({ file }) => (local.test(file) ? [] : file));
  t.deepEqual(native(reachedFrom("client/index.ts", ...remote)), []);
});
