import { existsSync, readFileSync, writeFileSync } from "node:fs";
import test from "ava";
import { limits } from "../schemas/limits.ts";
import { withCurrentDiagrams } from "./support/lifecycles.ts";
import { operationsReference } from "./support/reference.ts";

const page = (name) => new URL(`../docs/${name}.md`, import.meta.url);
const UNITS = {
  "": 1,
  "%": 1,
  KiB: 2 ** 10,
  MiB: 2 ** 20,
  GiB: 2 ** 30,
  s: 1000,
  min: 60_000,
  h: 3_600_000,
  d: 86_400_000,
};

test("docs/operations.md is current", (t) => {
  if (process.env.UPDATE_DOCS) writeFileSync(page("operations"), operationsReference());
  const advice = "Run: UPDATE_DOCS=1 npx ava test/docs.test.ts";
  t.is(readFileSync(page("operations"), "utf8"), operationsReference(), advice);
});

test("the diagrams in docs/lifecycles.md are those of the machines", (t) => {
  const read = () => readFileSync(page("lifecycles"), "utf8");
  if (process.env.UPDATE_DOCS) writeFileSync(page("lifecycles"), withCurrentDiagrams(read()));
  t.is(read(), withCurrentDiagrams(read()), "Run: UPDATE_DOCS=1 npx ava test/docs.test.ts");
});

test("each figure in docs/limits.md is the one in force", (t) => {
  const rows = [...readFileSync(page("limits"), "utf8").matchAll(/^\| `(\w+)` \| (.*?) \|/gm)];
  t.not(rows.length, 0);
  for (const [, name, figure] of rows) {
    const [number, unit = ""] = figure.replaceAll(",", "").split(" ");
    t.is(number * UNITS[unit], limits[name], name);
  }
});

test("every source file that the guides for developers name exists", (t) => {
  const text = ["architecture", "developing"].map((name) => readFileSync(page(name), "utf8")).join("");
  const paths = [...text.matchAll(/`(\w[\w-]*\/[\w./-]+\.tsx?)`/g)].map(([, path]) => path);
  t.true(paths.length > 40);
  t.deepEqual(
    paths.filter((path) => !existsSync(new URL(`../${path}`, import.meta.url))),
    [],
  );
});
