// Installs and builds whatever is out of date. It runs before anything is installed, so it uses only Node itself.
import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";

const LIBRARY = ["client", "schemas", "system"];
const sourceFolders = JSON.parse(readFileSync("tsconfig.json", "utf8")).include;
const settings = ["package.json", "package-lock.json", "tsconfig.json", ...filesIn("scripts")];
const inputs = (folders) => [...settings, ...folders.flatMap(filesIn)];
const compiled = () => LIBRARY.flatMap((folder) => filesIn(join("dist", folder)));

unlessCurrent(install, ["package-lock.json"], () => ["node_modules/.package-lock.json"]);
unlessCurrent(library, inputs(LIBRARY), compiled);
unlessCurrent(command, inputs(sourceFolders), () => ["dist/command", "dist/cli"].flatMap(filesIn));
unlessCurrent(dashboard, inputs(["dashboard", ...LIBRARY]), () => filesIn("dist/dashboard"));
const PACKED = ["dist/cli", "dist/command", "dist/dashboard", "deploy", "integrations/pytest/src"];
unlessCurrent(release, inputs(PACKED), () => filesIn("dist/release"));

function install() {
  console.error("Installing dependencies.");
  // Native dependencies ship prebuilt, so none needs its install script. The flags that say where and what to install
  // undo settings inherited from an outer npm, as in `npm install --global GIT_URL` or `npm pack --dry-run`.
  run(
    "npm install --no-save --ignore-scripts --no-audit --no-fund --loglevel=error " +
      "--include=dev --global=false --location=project --dry-run=false",
  );
}

function library() {
  for (const output of compiled()) {
    const source = relative("dist", output).replace(/\.(d\.ts|js)$/, ".ts");
    if (!existsSync(source)) rmSync(output, { force: true });
  }
  // Checking types is the job of `npm run typecheck`.
  run("tsc --noCheck --project tsconfig.build.json");
}

function command() {
  run("node scripts/bundle-command.js");
}

function dashboard() {
  run("node scripts/bundle-dashboard.js");
}

function release() {
  run("node scripts/pack-release.js");
}

/** Runs `step`, unless its inputs are as it last found them and its outputs as it left them. */
function unlessCurrent(step, inputs, outputs) {
  const path = `node_modules/.last-${step.name}`;
  const found = stamp(inputs);
  if (existsSync(path) && readFileSync(path, "utf8") === found + stamp(outputs())) return;
  step();
  writeFileSync(path, found + stamp(outputs()));
}

function stamp(files) {
  return files.map((file) => `${file} ${statSync(file, { throwIfNoEntry: false })?.mtimeMs}\n`).join("");
}

function filesIn(folder) {
  if (!existsSync(folder)) return [];
  return readdirSync(folder, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => join(entry.parentPath, entry.name));
}

/** Output goes to stderr, since stdout belongs to the command that this prepares for. */
function run(command) {
  if (spawnSync(command, { shell: true, stdio: ["ignore", 2, 2] }).status === 0) return;
  console.error(`This failed: ${command}`);
  process.exit(1);
}
