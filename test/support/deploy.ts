import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import test from "ava";
import { finished, spawnProgram } from "./process.ts";

export const CHECKOUT = join(import.meta.dirname, "../..");
export const deployed = (path) => join(CHECKOUT, "deploy", path);
export const readDeployed = (path) => readFileSync(deployed(path), "utf8");

/** A path among what deploy/fetch-checkers.sh fetches. */
export function checker(path) {
  const found = join(process.env.XDG_CACHE_HOME ?? join(homedir(), ".cache"), "muster-checkers", path);
  if (!existsSync(found)) throw new Error(`There is no ${found}. Run deploy/fetch-checkers.sh.`);
  return found;
}

export const run = (program, args, options?) => finished(spawnProgram(program, args, options));

/** For tests that mount their own folders over /etc or /sys, where no other process sees it. That takes root. */
export const testWithMounts = spawnSync("unshare", ["--mount", "true"]).status === 0 ? test : test.skip;

/** Starts a program in a mount namespace of its own, or not at all if a mount fails. Each is `[from, over]`. */
export function spawnWithMounts(mounts, argv, options?) {
  const script = 'while [ "$1" != -- ]; do mount --no-mtab --rbind "$1" "$2"; shift 2; done; shift; exec "$@"';
  return spawnProgram("unshare", ["--mount", "sh", "-ec", script, "sh", ...mounts.flat(), "--", ...argv], options);
}

/** Every value that a unit gives a setting. */
export const settingsOf = (unit, name) =>
  [...unit.matchAll(new RegExp(`^${name}=(.*)`, "gm"))].map(([, value]) => value);
