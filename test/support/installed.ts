// Hosts that the install line sets up, and other builds for them to start from.
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { Installation } from "../../system/releases/installation.ts";
import { version } from "../../system/version.ts";
import { finished, spawnProgram, tempDir } from "./process.ts";

/** Shared, which saves each machine from compiling the command. */
const codeCache = tempDir();

const which = (name) =>
  process.env.PATH.split(":")
    .map((folder) => join(folder, name))
    .find((path) => fs.existsSync(path));

/** A user whose PATH has only these programs, on a machine with no systemd to install a service in. */
export function bareMachine(t, programs = ["sh", "curl", "node"], prefix = tempDir()) {
  const [home, bin] = [tempDir(), tempDir()];
  for (const name of programs) fs.symlinkSync(name === "node" ? process.execPath : which(name), join(bin, name));
  const stateDir = tempDir();
  const env = {
    PATH: bin,
    HOME: home,
    XDG_CACHE_HOME: codeCache,
    NODE_EXTRA_CA_CERTS: "",
    MUSTER_PREFIX: prefix,
    MUSTER_STATE_DIR: stateDir,
    MUSTER_HARDWARE_ROOT: home,
    MUSTER_SYSFS_ROOT: home,
  };
  /** Each gets a process group, so that `killAll` also ends what it has started. */
  function sh(line, more = {}) {
    const program = spawnProgram("/bin/sh", ["-c", line], { env: { ...env, ...more }, detached: true });
    function killAll(signal = "SIGKILL") {
      try {
        process.kill(-program.child.pid, signal);
      } catch (error) {
        if (error.code !== "ESRCH") throw error;
      }
      return program.exited;
    }
    t.teardown(() => killAll());
    return { ...program, killAll, online: async () => (await program.waitFor(/Host (\w+) is online/))[1] };
  }
  const installation = new Installation(join(prefix, "lib/muster"));
  const muster = (words, more?) => sh(`exec ${prefix}/bin/muster ${words}`, more);
  return { home, bin, prefix, stateDir, installation, sh, muster, run: (line, more?) => finished(sh(line, more)) };
}

/** Renames the installed release, so that it differs from the server's. Returns its new version. */
export function makeOutdated(installation: Installation, name = "old") {
  const sha256 = createHash("sha256").update(name).digest("hex");
  const old = `0.0.1+${sha256.slice(0, 12)}`;
  fs.renameSync(installation.folderOf(version), installation.folderOf(old));
  const file = join(installation.folderOf(old), "dist/release/release.json");
  fs.writeFileSync(file, JSON.stringify({ version: old, sha256 }));
  installation.point("current", old);
  return old;
}

/** For NODE_OPTIONS: while the file exists, an agent of the server's version runs this script as it starts. */
export function sabotage(script: string) {
  const flag = join(tempDir(), "broken");
  const preload = join(dirname(flag), "preload.cjs");
  const isNewAgent = `process.argv[1]?.includes(${JSON.stringify(version)}) && process.argv[2] === "agent"`;
  const applies = `${isNewAgent} && process.argv[3] !== "upgrade" && require("fs").existsSync(${JSON.stringify(flag)})`;
  fs.writeFileSync(preload, `if (${applies}) { ${script} }`);
  fs.writeFileSync(flag, "");
  return { env: { NODE_OPTIONS: `--require=${preload}` }, end: () => fs.rmSync(flag) };
}
