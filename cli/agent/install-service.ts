import { type ExecFileOptions, execFile } from "node:child_process";
import { existsSync, realpathSync } from "node:fs";
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { readIdentity } from "../../agent/identity/file.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import { escapeControls, printToStderr } from "../terminal.ts";
import { UNIT, UPGRADE_TRIGGER } from "./service-files.ts";

const SERVICE_PATH = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
/** What the unit's ProtectHome and PrivateTmp hide. */
const HIDDEN = /^\/(home|root|run\/user|tmp|var\/tmp)\//;
const NOBODY = 65_534;
const JOIN_WAIT_MS = 30_000;
const SEE_LOG = "See why with: journalctl --unit muster-agent --lines 20";

export async function runTool(program: string, args: string[], options: ExecFileOptions = {}): Promise<string> {
  try {
    return String((await promisify(execFile)(program, args, options)).stdout).trim();
  } catch (cause) {
    const missing = (cause as NodeJS.ErrnoException).code === "ENOENT";
    throw new Problem(missing ? `${program} is not installed. Install it, and try again.` : messageOf(cause).trim());
  }
}

/** A Node from nvm, or a Muster linked to a checkout in a home folder, works in a shell and not in the service. */
export async function requireSystemWideMuster(muster = "muster"): Promise<void> {
  for (const program of ["node", muster]) {
    const found = SERVICE_PATH.map((folder) => resolve(folder, program)).find(existsSync);
    const path = found && realpathSync(found);
    if (path && !HIDDEN.test(path)) continue;
    const fault = path ? `${found} leads to ${path}, which the service cannot see` : `there is no ${program} for it`;
    throw new Problem(`The service could not start: ${fault}. Install ${program} in /usr/local/bin or /usr/bin.`);
  }
  const asService = { uid: NOBODY, gid: NOBODY, cwd: "/", env: { PATH: SERVICE_PATH.join(":"), HOME: "/" } };
  await runTool("/usr/bin/env", [muster, "--version"], asService).catch((error: unknown) => {
    throw new Problem(
      "The service could not start: muster does not run for an ordinary user. " +
        `Check the system's Node, and that all can read Muster's files.\n${messageOf(error)}`,
    );
  });
}

export async function startService(withUpgrades: boolean): Promise<void> {
  try {
    await runTool("udevadm", ["control", "--reload"]);
    await runTool("udevadm", ["trigger", ...["usb", "tty", "hidraw"].map((name) => `--subsystem-match=${name}`)]);
  } catch (error) {
    // A container has no udev, and takes its devices as they are.
    printToStderr(`The udev rule is not in force yet. ${messageOf(error)}`);
  }
  await runTool("systemctl", ["daemon-reload"]);
  await runTool("systemctl", ["restart", UNIT, ...(withUpgrades ? [UPGRADE_TRIGGER] : [])]);
}

/** Waits for the join, and describes its result. The service must have started, and so have read the join file. */
export async function awaitJoin(stateDir: string, joinFile: string): Promise<string> {
  if (existsSync(joinFile)) throw new Problem(`The agent did not take ${joinFile}. ${SEE_LOG}`);
  for (const deadline = performance.now() + JOIN_WAIT_MS; performance.now() < deadline; await sleep(250)) {
    const state = await runTool("systemctl", ["show", "--value", "--property=SubState", UNIT]);
    if (state !== "running") throw new Problem(`The agent is installed, but has stopped. ${SEE_LOG}`);
    const saved = await readIdentity(stateDir);
    const hostId = saved && "secret" in saved && !saved.token && saved.host_id;
    if (hostId) return escapeControls(`This machine is ${hostId}. Its agent has started, and starts at each boot.`);
  }
  throw new MusterError("unavailable", `The agent is installed, and is still trying to join. ${SEE_LOG}`);
}
