// The native packages of every platform that hosts have. npm installs only those of the machine that it runs on.
import { execSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

/** What the command's bundle leaves out. */
const NATIVE = ["@serialport/bindings-cpp", "koffi", "usb"];
const FOR_HOSTS = /-linux-(x64|arm64|arm)(-|$)/;
/** Needed only to compile. */
const UNUSED = /^(@types\/|node-addon-api$)/;

const { packages } = JSON.parse(readFileSync("package-lock.json", "utf8"));

/** Where Node finds a package from another's folder. */
function locate(name, from) {
  const path = `${from}${from && "/"}node_modules/${name}`;
  if (packages[path]) return path;
  if (!from) throw new Error(`package-lock.json lacks ${name}.`);
  return locate(name, from.replace(/\/?node_modules\/(@[^/]+\/)?[^/]+$/, ""));
}

/** The folder that holds each package, by its path in node_modules. The first call fetches them from the registry. */
export function nativePackages() {
  const needed = new Set(NATIVE.map((name) => locate(name, "")));
  const binaries = {};
  for (const path of needed) {
    const { dependencies = {}, optionalDependencies = {} } = packages[path];
    for (const name of Object.keys(dependencies)) if (!UNUSED.test(name)) needed.add(locate(name, path));
    for (const name of Object.keys(optionalDependencies)) {
      if (FOR_HOSTS.test(name)) binaries[name] = packages[locate(name, path)];
    }
  }
  const folder = fetchBinaries(binaries);
  return new Map([
    ...[...needed].map((path) => [path, path]),
    ...Object.keys(binaries).map((name) => [`node_modules/${name}`, join(folder, "node_modules", name)]),
  ]);
}

/** Installs them from a lock file that names no platform, so npm takes them all, and still checks each digest. */
function fetchBinaries(binaries) {
  const entries = Object.entries(binaries);
  const dependencies = Object.fromEntries(entries.map(([name, { version }]) => [name, version]));
  const locked = entries.map(([name, { version, integrity }]) => [`node_modules/${name}`, { version, integrity }]);
  const lock = JSON.stringify({
    lockfileVersion: 3,
    packages: { "": { dependencies }, ...Object.fromEntries(locked) },
  });
  const folder = `node_modules/.cache/native-${createHash("sha256").update(lock).digest("hex").slice(0, 12)}`;
  if (existsSync(join(folder, "fetched"))) return folder;
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, "package.json"), JSON.stringify({ dependencies }));
  writeFileSync(join(folder, "package-lock.json"), lock);
  // As in bootstrap.js, the last flags undo the settings of an outer npm.
  execSync(
    "npm ci --force --ignore-scripts --no-audit --no-fund --loglevel=error --prefer-offline " +
      "--prefix=. --global=false --location=project --dry-run=false",
    { cwd: folder, stdio: ["ignore", "ignore", 2] },
  );
  writeFileSync(join(folder, "fetched"), "");
  return folder;
}
