import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { USE_ANOTHER } from "./settings.ts";

/** What is installed for new data. */
export const DEFAULT_VERSION = "8.0.23";

const RECORD_FORMAT = 1;

/** "8.0" for 8.0.23. Data opens with any release of the series that wrote it, but not always with another series. */
export function seriesOf(version: string): string {
  return version.split(".", 2).join(".");
}

export function unsupportedProcessor(): Problem {
  return new Problem(
    "This processor cannot run MongoDB 8, which needs AVX on x86-64, or ARMv8.2-A on Arm (a Raspberry Pi 5, not a 4). " +
      "In a virtual machine, pass the host's processor type through. Otherwise run the server on another machine " +
      `(agents need no MongoDB), or ${USE_ANOTHER}.`,
  );
}

/** The version of a mongod program. Throws a `Problem` if the processor cannot run it, and an `Error` otherwise. */
export async function versionOf(program: string): Promise<string> {
  const { stdout } = await promisify(execFile)(program, ["--version"], { timeout: 60_000 }).catch(
    (error: { signal?: string }) => {
      throw error.signal === "SIGILL" ? unsupportedProcessor() : error;
    },
  );
  const version = /^db version v(\d+\.\d+\.\d+)/m.exec(stdout)?.[1];
  if (!version) throw new Error(`${program} does not give its version`);
  return version;
}

/** The version of MongoDB that made the data in `folder`, if there is data yet. */
export async function dataVersion(folder: string): Promise<string | undefined> {
  if (!existsSync(join(folder, "data", "WiredTiger"))) return undefined;
  const path = join(folder, "version.json");
  const unreadable = (reason: string): Problem =>
    new Problem(
      `Cannot tell which MongoDB wrote ${folder}, because ${path} is unreadable (${reason}). Restore it, or write ` +
        `{"format":${RECORD_FORMAT},"version":"${DEFAULT_VERSION}"} there, with the version that mongod.log names.`,
    );
  const record: { format?: unknown; version?: unknown } | null = await readFile(path, "utf8")
    .then(JSON.parse)
    .catch((error: unknown) => Promise.reject(unreadable(messageOf(error))));
  if (Number(record?.format) > RECORD_FORMAT) throw new Problem(`A newer Muster wrote ${path}. Upgrade Muster.`);
  if (typeof record?.version === "string" && /^8\.\d+\.\d+$/.test(record.version)) return record.version;
  throw unreadable("it names no version of MongoDB 8");
}

export function recordDataVersion(folder: string, version: string): Promise<void> {
  return writeDurably(join(folder, "version.json"), `${JSON.stringify({ format: RECORD_FORMAT, version })}\n`);
}
