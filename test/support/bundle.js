// `npm test` starts hundreds of processes, and Node spends about half of each start on finding and compiling separate
// modules. So it runs bundles of the tests and of dist/, made anew for each run.
import { mkdirSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { pathToFileURL } from "node:url";
import { build } from "esbuild";

const ROOT = join(import.meta.dirname, "../..");
const DIST = join(ROOT, "dist");
/** Inside node_modules, a bundle finds the packages that it leaves out. */
const CACHE = join(ROOT, "node_modules/.cache");

/** These look for native code or helper programs beside their own files. */
const NOT_BUNDLED = [
  "@serialport/bindings-cpp",
  "fs-native-extensions",
  "koffi",
  "mongodb-memory-server-core",
  "open",
  "serialport",
  "usb",
];
/** Bundled CommonJS packages still `require` Node's own modules. */
const DEFINE_REQUIRE =
  'import { createRequire as newRequire } from "node:module"; const require = newRequire(import.meta.url);';

/** A module still finds the files beside its origin. A script that it runs is the compiled one, in dist/. */
const keepImportMeta = {
  name: "keep-import-meta",
  setup({ onLoad }) {
    onLoad({ filter: /\.[jt]s$/ }, ({ path }) => {
      if (path.startsWith(join(ROOT, "node_modules"))) return undefined;
      const compiled = path.startsWith(DIST) ? path : join(DIST, relative(ROOT, path));
      const scriptUrl = (_, script) => JSON.stringify(pathToFileURL(join(dirname(compiled), script)));
      const contents = readFileSync(path, "utf8")
        .replaceAll("import.meta.url", () => JSON.stringify(pathToFileURL(path)))
        .replaceAll("import.meta.dirname", () => JSON.stringify(dirname(path)))
        .replaceAll(/import\.meta\.resolve\("(\.[^"]*)"\)/g, scriptUrl);
      return { contents, loader: "default" };
    });
  },
};

/** Resolves with a folder that lasts as long as this process. Its files mirror test/ and dist/. */
export async function bundle() {
  mkdirSync(CACHE, { recursive: true });
  const folder = mkdtempSync(join(CACHE, "muster-"));
  process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
  const common = {
    absWorkingDir: ROOT,
    outbase: ROOT,
    outdir: folder,
    bundle: true,
    splitting: true,
    keepNames: true,
    format: "esm",
    platform: "node",
    outExtension: { ".js": ".mjs" },
    plugins: [keepImportMeta],
  };
  await Promise.all([
    build({ ...common, entryPoints: ["dist/cli/main.js"], external: NOT_BUNDLED, banner: { js: DEFINE_REQUIRE } }),
    build({
      ...common,
      entryPoints: ["test/**/*.test.ts"],
      packages: "external",
      sourcemap: true,
      sourcesContent: false,
    }),
  ]);
  return folder;
}
