// A device's `vars` and `services`. Their values may be secret, so no message here quotes one.
import { Problem } from "../../schemas/errors.ts";
import { fillIn, placeholdersIn, varOf } from "./placeholders.ts";

export type Vars = Record<string, string>;

export interface TcpAddress {
  host: string;
  port: number;
}

/** What these functions need of a device. */
interface DeviceValues {
  name: string;
  vars: Vars;
  services: Record<string, string>;
}

const ADDRESS = /^(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+)):(\d{1,5})$/i;

/** Reads HOST:PORT, where an IPv6 address is in brackets. */
export function parseTcpAddress(text: string): TcpAddress | undefined {
  const [, bracketed, name, digits] = ADDRESS.exec(text) ?? [];
  const [host, port] = [bracketed ?? name, Number(digits)];
  return host && port >= 1 && port <= 65_535 ? { host, port } : undefined;
}

/** The first var that the templates name and the device lacks. */
export function missingVar(templates: string[], vars: Vars): string | undefined {
  return templates
    .flatMap(placeholdersIn)
    .flatMap((name) => varOf(name) ?? [])
    .find((name) => !Object.hasOwn(vars, name));
}

export function requireVars(templates: string[], { name, vars }: Pick<DeviceValues, "name" | "vars">): void {
  const missing = missingVar(templates, vars);
  if (missing) throw new Problem(`${name} has no {vars.${missing}}. Add it to the device's vars in the host's config.`);
}

/** Fills in a template whose only placeholders are vars that the device has. */
export function fillInVars(template: string, vars: Vars, encode = (value: string): string => value): string {
  return fillIn(template, (name) => encode(vars[varOf(name) ?? ""] ?? ""));
}

/** Undefined if the device has no such service. Throws a Problem if its vars do not make an address of it. */
export function serviceAddress(device: DeviceValues, service: string): TcpAddress | undefined {
  if (!Object.hasOwn(device.services, service)) return undefined;
  const template = device.services[service] as string;
  requireVars([template], device);
  const address = parseTcpAddress(fillInVars(template, device.vars));
  if (address) return address;
  throw new Problem(`The service ${service} of ${device.name} is not HOST:PORT. Check its vars in the host's config.`);
}
