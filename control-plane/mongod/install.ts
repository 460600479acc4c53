import { mkdir, rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { stripVTControlCharacters } from "node:util";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { packageFolder } from "../../system/version.ts";
import { spawnTethered } from "./exit-with-parent.ts";
import { type MongodSettings, USE_ANOTHER } from "./settings.ts";
import { seriesOf, versionOf } from "./version.ts";

const PROGRESS_EVERY_MS = 5_000;
const COMMAND_NOT_FOUND = 127;

interface Installation {
  version: string;
  /** The folder that gets `bin/mongod`. It appears whole or not at all. */
  home: string;
  lock: number;
}

interface Source {
  name: string;
  command: string[];
  env?: NodeJS.ProcessEnv;
}

/** Installs from the first source that works, and returns the version that it gave. */
export async function install({ version, home, lock }: Installation, settings: MongodSettings): Promise<string> {
  const series = seriesOf(version);
  const scratch = `${home}.partial`;
  const prefix = join(scratch, "prefix");
  const failures: string[] = [];
  settings.report(`Installing MongoDB ${series} in ${home}. This happens once.`);
  for (const source of sources(version, scratch, prefix)) {
    try {
      await rm(scratch, { recursive: true, force: true });
      await mkdir(scratch);
      if (!(await fetchFrom(source, lock, settings))) continue;
      await rm(home, { recursive: true, force: true });
      await rename(prefix, home);
      const installed = await versionOf(join(home, "bin", "mongod"));
      if (seriesOf(installed) !== series) throw new Error(`it gave MongoDB ${installed}`);
      settings.report(`Installed MongoDB ${installed} from ${source.name}.`);
      return installed;
    } catch (error) {
      settings.signal?.throwIfAborted();
      if (error instanceof Problem) throw error;
      failures.push(
        `From ${source.name}: ${messageOf(error)
          .replace(/\s+/g, " ")
          .replace(/[. ]+$/, "")}.`,
      );
    } finally {
      await rm(scratch, { recursive: true, force: true });
    }
  }
  throw new Problem(
    `Cannot install MongoDB ${series}. ${failures.join(" ")} ` +
      `Check the network and try again, put a mongod ${series} on PATH, or ${USE_ANOTHER}.`,
  );
}

function sources(version: string, scratch: string, prefix: string): Source[] {
  const create = ["create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"];
  return [
    ...["micromamba", "conda"].map((tool) => ({
      name: `conda-forge (${tool})`,
      command: [tool, ...create, `mongodb=${seriesOf(version)}`],
      // Packages go in the scratch folder too, so an interruption leaves nothing half-written in the user's own cache.
      env: { CONDA_PKGS_DIRS: join(scratch, "packages"), CONDA_REGISTER_ENVS: "false" },
    })),
    {
      name: "MongoDB's download site",
      command: [
        process.execPath,
        join(packageFolder, "dist/command/download-mongod.cjs"),
        version,
        join(prefix, "bin"),
        scratch,
      ],
    },
  ];
}

/** False if this machine lacks the source's tool. */
async function fetchFrom(source: Source, lock: number, { report, signal }: MongodSettings): Promise<boolean> {
  signal?.throwIfAborted();
  const { child, ended } = spawnTethered(source.command, { lock, output: "pipe", env: source.env });
  let percent = "";
  let complaints = "";
  if (child.stdout) {
    createInterface(child.stdout).on("line", (line) => {
      percent = /[\d.]+%/.exec(line)?.[0] ?? percent;
    });
  }
  child.stderr?.setEncoding("utf8").on("data", (text: string) => {
    complaints = (complaints + text).slice(-4096);
  });
  let waitedMs = 0;
  const progress = setInterval(() => {
    waitedMs += PROGRESS_EVERY_MS;
    report(`Fetching MongoDB from ${source.name}: ${percent && `${percent} after `}${waitedMs / 1000} s.`);
  }, PROGRESS_EVERY_MS);
  const giveUp = (): void => void child.kill("SIGKILL");
  signal?.addEventListener("abort", giveUp);
  const outcome = await ended;
  signal?.removeEventListener("abort", giveUp);
  clearInterval(progress);

  if (outcome === 0) return true;
  if (outcome === COMMAND_NOT_FOUND) return false;
  const lastLines = stripVTControlCharacters(complaints).trim().split("\n").slice(-4).join(" ");
  throw new Error(lastLines || `it ended with ${outcome}`);
}
