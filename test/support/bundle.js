// Ava starts a process for each file, and Node spends about half of each start on finding and compiling separate
// modules. So it runs bundles of the tests, made anew for each run.
import { mkdirSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { dirname, join } from "node:path";
import { pathToFileURL } from "node:url";
import { build } from "esbuild";

const ROOT = join(import.meta.dirname, "../..");
/** Inside node_modules, a bundle finds the packages that it leaves out. */
const CACHE = join(ROOT, "node_modules/.cache");

/** A module still finds the files beside its origin. */
const keepImportMeta = {
  name: "keep-import-meta",
  setup({ onLoad }) {
    onLoad({ filter: /\.[jt]s$/ }, ({ path }) => {
      const contents = readFileSync(path, "utf8")
        .replaceAll("import.meta.url", () => JSON.stringify(pathToFileURL(path)))
        .replaceAll("import.meta.dirname", () => JSON.stringify(dirname(path)));
      return { contents, loader: "default" };
    });
  },
};

/** Bundles these test files, or patterns of them. Resolves with a folder that mirrors test/ while this process lasts. */
export async function bundle(entryPoints) {
  mkdirSync(CACHE, { recursive: true });
  const folder = mkdtempSync(join(CACHE, "muster-"));
  process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
  await build({
    entryPoints,
    absWorkingDir: ROOT,
    outbase: ROOT,
    outdir: folder,
    outExtension: { ".js": ".mjs" },
    bundle: true,
    splitting: true,
    keepNames: true,
    format: "esm",
    platform: "node",
    packages: "external",
    sourcemap: true,
    sourcesContent: false,
    plugins: [keepImportMeta],
  });
  return folder;
}
