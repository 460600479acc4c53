import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { validNameAndLabels } from "../../agent/identity/open.ts";
import { Problem } from "../../schemas/errors.ts";
import { COMMAND, type Installation } from "../../system/releases/installation.ts";
import { packageFolder } from "../../system/version.ts";
import type { InstallFlags } from "./flags.ts";

export const UNITS = "/etc/systemd/system";
export const UNIT = "muster-agent.service";
export const UPGRADE_TRIGGER = "muster-agent-upgrade.path";
export const STATE_DIR = "/var/lib/muster-agent";

/** Whether systemd runs an agent from this installation. */
export function isService({ home }: Installation): boolean {
  const path = join(UNITS, UNIT);
  return (
    existsSync("/run/systemd/system") && existsSync(path) && readFileSync(path, "utf8").includes(` ${home}/current/`)
  );
}

function readDeployFile(path: string): Promise<string> {
  return readFile(join(packageFolder, "deploy", path), "utf8");
}

/** Without user namespaces systemd could not start the unit, so there it loses the paragraph that asks for one. */
function forThisHost(unit: string): string {
  if (process.getuid?.() !== 0 || spawnSync("unshare", ["--user", "true"]).status !== 1) return unit;
  return unit.replace(/^(#.*\n)*PrivateUsers=yes\n(.+\n)*\n/m, "");
}

/** One word of a unit's command line, in which systemd expands no specifier or variable. */
function unitWord(text: string): string {
  return JSON.stringify(text).replace(/[%$]/g, "$&$&");
}

/** The units of an installation, which run its own command, whatever other `muster` the system has. */
async function upgradableUnits(agentUnit: string, { home }: Installation): Promise<Record<string, string>> {
  if (!/^[\w./-]+$/.test(home)) throw new Problem(`A unit cannot name ${home}. Choose a plainer MUSTER_PREFIX.`);
  const adapt = (unit: string): string =>
    unit.replaceAll("/usr/local/lib/muster", home).replaceAll(" muster agent ", ` ${home}/current/${COMMAND} agent `);
  const launcher = `ExecStart=/bin/sh ${home}/current/deploy/systemd/start-agent.sh ${home}`;
  const units: Record<string, string> = {
    [`${UNITS}/${UNIT}`]: adapt(agentUnit).replace(/^ExecStart=\S+ muster/m, launcher),
  };
  for (const name of [UPGRADE_TRIGGER, "muster-agent-upgrade.service"]) {
    units[`${UNITS}/${name}`] = adapt(await readDeployFile(`systemd/${name}`));
  }
  return units;
}

/** The files that every install replaces, by path. None holds a secret. */
export async function systemFiles(flags: InstallFlags, installation?: Installation): Promise<Record<string, string>> {
  const { name, labels = {} } = validNameAndLabels({ name: flags.name, labels: flags.label });
  const words = [
    ...(name ? [`--name=${name}`] : []),
    ...Object.entries(labels).map(([key, value]) => `--label=${key}=${value}`),
    ...(flags.simulated ? ["--simulated"] : []),
  ];
  const path = `${UNITS}/${UNIT}`;
  const shipped = await readDeployFile(`systemd/${UNIT}`);
  const unit = flags.root === undefined ? forThisHost(shipped) : shipped;
  const units = installation ? await upgradableUnits(unit, installation) : { [path]: unit };
  return {
    ...units,
    [path]: (units[path] as string).replace(/^ExecStart=.*/m, (line) => [line, ...words.map(unitWord)].join(" ")),
    "/etc/sysusers.d/muster-agent.conf": await readDeployFile("systemd/muster-agent.sysusers"),
    "/etc/udev/rules.d/70-muster.rules": await readDeployFile("udev/70-muster.rules"),
  };
}
