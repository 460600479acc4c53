import { readFile } from "node:fs/promises";
import { ignoring, isSystemError } from "../../system/bugs.ts";

/** The unit's EnvironmentFile. It may hold a password, so only root can read it. */
export const PROXY_PATH = "/etc/muster/proxy.env";
const VARIABLES = ["HTTPS_PROXY", "NO_PROXY"];

const settingOf = (name: string): string => process.env[name.toLowerCase()] || process.env[name] || "";

/** This process's proxy settings in systemd's syntax, or undefined if it has no proxy. */
export function proxyFileContent(): string | undefined {
  if (!settingOf("HTTPS_PROXY")) return undefined;
  return VARIABLES.map((name) => `${name}="${settingOf(name).replace(/["\\$`]/g, "\\$&")}"\n`).join("");
}

/** Takes over the service's proxy settings, unless this process has a proxy of its own. Returns whether it did. */
export async function adoptServiceProxy(): Promise<boolean> {
  if (settingOf("HTTPS_PROXY")) return false;
  const content = (await readFile(PROXY_PATH, "utf8").catch(ignoring(isSystemError))) ?? "";
  for (const name of VARIABLES) {
    const [, quoted, bare] = new RegExp(`^${name}=(?:"(.*)"|(.*))$`, "m").exec(content) ?? [];
    const value = quoted?.replace(/\\(.)/g, "$1") ?? bare;
    if (value) process.env[name.toLowerCase()] = value;
  }
  return settingOf("HTTPS_PROXY") !== "";
}
