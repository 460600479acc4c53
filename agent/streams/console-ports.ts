import { DEFAULT_CONSOLE, MOST_CONSOLES } from "../../schemas/entities/stored-console.ts";
import { variableSuffix } from "../config/placeholders.ts";
import type { Device } from "../devices/device.ts";
import type { ResolvedPart } from "../discovery/resolve-devices.ts";

/** The ports that the config has named: as parts, or in a rule's `ports`. */
function namedPorts(parts: ResolvedPart[]): string[] {
  return parts.flatMap(({ name, spec, ports }) => {
    if (spec.shared) return [];
    if (parts.length > 1) return ports.length === 1 || spec.path || spec.port ? [name] : [];
    return ports.length > 1 ? ports.map((port) => port.name).filter((each) => spec.portNames?.[each]) : [];
  });
}

/**
 * The ports beside the default one that are taken to be consoles. Opening a port locks it and raises DTR, so one that
 * has no name, or that a command mentions, is left alone: it may be a debugger's or a relay's.
 */
export function otherConsolesOf({ resolved: { parts, spec }, actions }: Device): string[] {
  const { byName, before, after } = actions;
  const commands = JSON.stringify([spec.power, before, after, ...byName.values()]);
  const isMentioned = (name: string): boolean =>
    [`{${name}.`, `MUSTER_DEVICE_${variableSuffix(name)}_`].some((text) => commands.includes(text));
  return namedPorts(parts)
    .filter((name) => name !== DEFAULT_CONSOLE && !isMentioned(name))
    .slice(0, MOST_CONSOLES - 1);
}
