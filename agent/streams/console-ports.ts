import { DEFAULT_CONSOLE, MOST_CONSOLES } from "../../schemas/entities/stored-console.ts";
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
 * The ports beside the default one whose names say that they are consoles. Opening a port locks it and raises DTR, so
 * any other is left alone: it may be a debugger's or a relay's.
 */
export function otherConsolesOf({ resolved }: Device): string[] {
  return namedPorts(resolved.parts)
    .filter((name) => name !== DEFAULT_CONSOLE && name.includes(DEFAULT_CONSOLE))
    .slice(0, MOST_CONSOLES - 1);
}
