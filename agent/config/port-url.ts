import { parseTcpAddress, type TcpAddress } from "./device-values.ts";

export interface PortUrl extends TcpAddress {
  /** Otherwise it is plain TCP, which carries only data. */
  rfc2217: boolean;
}

/** Reads the `path` of a port on a terminal server: rfc2217://HOST:PORT or socket://HOST:PORT. */
export function parsePortUrl(path: string): PortUrl | undefined {
  const [, scheme, rest = ""] = /^(rfc2217|socket):\/\/(.+)$/.exec(path) ?? [];
  const address = parseTcpAddress(rest);
  return address && { ...address, rfc2217: scheme === "rfc2217" };
}
