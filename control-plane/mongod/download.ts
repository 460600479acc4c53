// `node download-mongod.cjs VERSION FOLDER SCRATCH` puts MongoDB's own build of mongod in FOLDER. It is a program of its own
// because the library prints its progress and cannot be cancelled.
import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { rename } from "node:fs/promises";
import { createRequire } from "node:module";
import { join } from "node:path";
import { messageOf } from "../../schemas/errors.ts";

const LIBRARY = "mongodb-memory-server-core";

type BinaryModule = typeof import("mongodb-memory-server-core/lib/util/DryMongoBinary.js");
type DownloadModule = typeof import("mongodb-memory-server-core/lib/util/MongoBinaryDownload.js");

const [version, downloadDir, scratch] = process.argv.slice(2) as [string, string, string];

/**
 * The library is a development dependency, so that hosts do not install it. A clone has it. Elsewhere npm fetches the
 * version that package.json pins, into the scratch folder.
 */
function libraryFolder(): string {
  const require = createRequire(import.meta.url);
  const installed = require.resolve.paths(LIBRARY)?.find((folder) => existsSync(join(folder, LIBRARY)));
  if (installed) return join(installed, LIBRARY);
  const pinned = `${LIBRARY}@${require("muster/package.json").devDependencies[LIBRARY]}`;
  const where = ["--global=false", "--prefix", scratch, "--cache", join(scratch, "npm-cache")];
  const quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"];
  const npm = spawnSync("npm", ["install", pinned, "--ignore-scripts", ...where, ...quiet], { encoding: "utf8" });
  if (npm.error)
    throw new Error(`its downloader, ${pinned}, is fetched with npm, which did not run (${npm.error.message})`);
  if (npm.status !== 0) throw new Error(`npm could not fetch its downloader, ${pinned}: ${npm.stderr}`);
  return join(scratch, "node_modules", LIBRARY);
}

async function download(): Promise<void> {
  const load = createRequire(join(libraryFolder(), "package.json"));
  const { DryMongoBinary }: BinaryModule = load("./lib/util/DryMongoBinary.js");
  const { MongoBinaryDownload }: DownloadModule = load("./lib/util/MongoBinaryDownload.js");
  const options = await DryMongoBinary.generateOptions({ version, downloadDir });
  // MongoDB has no Arm build for Debian, and so none for Raspberry Pi OS. Ubuntu's needs the same libraries.
  if (process.arch === "arm64" && options.os && "dist" in options.os && options.os.dist === "debian") {
    options.os = { os: "linux", dist: "ubuntu", release: "22.04" };
  }
  const binary = new MongoBinaryDownload({ ...options, version, downloadDir, checkMD5: true });
  await rename(await binary.getMongodPath(), join(downloadDir, "mongod"));
}

download().catch((error: unknown) => {
  // Later lines give advice on the library's own API.
  console.error(messageOf(error).split("\n", 2).join(" "));
  process.exitCode = 1;
});
