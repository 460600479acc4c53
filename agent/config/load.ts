import { hostname } from "node:os";
import { readTextFile } from "../../system/text-file.ts";
import { type AgentConfig, agentConfig, configLimits, type DeclaredDevice } from "./schema.ts";
import { parseYamlFile } from "./yaml-file.ts";

export function shortHostname(): string {
  return hostname().split(".")[0] as string;
}

function isOnThisHost({ hosts }: DeclaredDevice): boolean {
  const names = [hostname().toLowerCase(), shortHostname().toLowerCase()];
  return hosts?.some((host) => names.includes(host.toLowerCase())) ?? true;
}

/** Hosts that share a file may each have a device of one name, so names are compared only among this host's. */
const configOfThisHost = agentConfig.transform((config, context) => {
  const taken = new Set<string>();
  for (const [index, device] of config.devices.entries()) {
    if (!isOnThisHost(device)) continue;
    const ref = device.ref ?? device.name;
    if (taken.has(ref)) {
      const path = ["devices", index, device.ref ? "ref" : "name"];
      context.addIssue({ code: "custom", path, message: "expected a name that no other device on this host has" });
    }
    taken.add(ref);
  }
  return { ...config, devices: config.devices.filter(isOnThisHost) };
});

export function readConfigText(file: string): Promise<string> {
  return readTextFile(file, "the agent's config", configLimits.bytes);
}

/** The config as it applies to this host. `file` names it in errors. */
export function parseConfig(file: string, text: string): AgentConfig {
  return parseYamlFile(file, text, configOfThisHost);
}

/** With no file, the defaults. */
export async function loadConfig(file: string | undefined): Promise<AgentConfig> {
  return file === undefined ? agentConfig.parse({}) : parseConfig(file, await readConfigText(file));
}
