// Packs the built command for hosts, in the format that system/releases/archive.ts reads. The same source gives the
// same digest on any machine, so that servers which were built apart can stand in for each other.
import { createHash } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, relative, sep } from "node:path";
import { brotliCompressSync, constants } from "node:zlib";
import { build } from "esbuild";
import { nativePackages } from "./native-packages.js";

const OUTPUT = "dist/release";
const OWN = ["dist/cli", "dist/command", "dist/dashboard", "deploy/systemd", "deploy/udev", "integrations/pytest/src"];
/** What editors, Finder and Python leave behind would change the digest. */
const STRAY = /(^|\/)(\.|__pycache__|[^/]*\.egg-info)|~$/;
const LOADED = /\.(c?js|json|node)$|^licen[cs]e/i;
const NOT_LOADED = /^(node_modules|vendor|doc)\/|^prebuilds\/(?!linux-)|^cnoke/;

function filesIn(folder) {
  return readdirSync(folder, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => relative(folder, join(entry.parentPath, entry.name)).replaceAll(sep, "/"))
    .filter((file) => !STRAY.test(file));
}

/** deploy/install.sh, with the program that unpacks an archive in it. */
async function installer() {
  const { outputFiles } = await build({
    entryPoints: ["cli/agent/unpack.ts"],
    bundle: true,
    platform: "node",
    target: "node20.19",
    write: false,
  });
  const script = readFileSync("deploy/install.sh", "utf8");
  return script.replace("@UNPACK@", () => outputFiles[0].text.replaceAll("'", "'\\''"));
}

const { name, version, type } = JSON.parse(readFileSync("package.json", "utf8"));
const files = new Map([
  ["package.json", JSON.stringify({ name, version, type, exports: { "./package.json": "./package.json" } })],
  [`${OUTPUT}/install.sh`, await installer()],
  ["integrations/pytest/pyproject.toml", readFileSync("integrations/pytest/pyproject.toml")],
]);
for (const folder of OWN)
  for (const file of filesIn(folder)) files.set(`${folder}/${file}`, readFileSync(join(folder, file)));
for (const [path, folder] of nativePackages()) {
  const wanted = filesIn(folder).filter((file) => LOADED.test(file) && !NOT_LOADED.test(file));
  for (const file of wanted) files.set(`${path}/${file}`, readFileSync(join(folder, file)));
}

const paths = [...files.keys()].sort();
const contents = paths.map((path) => Buffer.from(files.get(path)));
const index = { version, files: paths.map((path, number) => [path, contents[number].length]) };
const archive = Buffer.concat([Buffer.from(`${JSON.stringify(index)}\n`), ...contents]);
const sha256 = createHash("sha256").update(archive).digest("hex");
const params = { [constants.BROTLI_PARAM_QUALITY]: 4, [constants.BROTLI_PARAM_LGWIN]: 24 };

// A server that is running keeps the files that it has opened.
rmSync(OUTPUT, { recursive: true, force: true });
mkdirSync(OUTPUT);
writeFileSync(`${OUTPUT}/install.sh`, files.get(`${OUTPUT}/install.sh`));
writeFileSync(`${OUTPUT}/archive.br`, brotliCompressSync(archive, { params }));
writeFileSync(`${OUTPUT}/release.json`, JSON.stringify({ version: `${version}+${sha256.slice(0, 12)}`, sha256 }));
