import { isIP } from "node:net";
import { hostname, networkInterfaces } from "node:os";
import { Problem } from "../../schemas/errors.ts";

const WILDCARDS = new Map([
  ["0.0.0.0", "127.0.0.1"],
  ["::", "::1"],
]);
const HOST_NAME = /^[a-z0-9_]([\w.-]{0,251}[a-z0-9])?$/i;
/** Bridges and links that exist only for containers and guests on this machine. */
const LOCAL_INTERFACE = /^(docker|br-|veth|virbr|lxc|lxd|cni|podman)/;

interface Address {
  host: string;
  port?: number | undefined;
}

export interface Addresses {
  /** Whether only this machine can reach the server. */
  loopback: boolean;
  certificateNames: string[];
  /** The URLs that other machines are given. */
  advertisedUrls(port: number): string[];
  /** The URL to use on this machine, whatever is advertised. */
  localUrl(scheme: string, port: number): string;
}

function urlOf(scheme: string, host: string, port: number): string {
  return `${scheme}://${isIP(host) === 6 ? `[${host}]` : host}:${port}`;
}

function parseAdvertised(text: string): Address {
  const [, bracketed, plain, port] = /^(?:\[(.+)\]|([^:]+))(?::(\d{1,5}))?$/.exec(text) ?? [];
  const host = isIP(text) ? text : (bracketed ?? plain ?? "");
  const portFits = port === undefined || (Number(port) >= 1 && Number(port) <= 65_535);
  // A zone such as %eth0 means nothing to another machine, and a name that ends in a number is a mistyped address.
  const hostFits = isIP(host) ? !host.includes("%") : HOST_NAME.test(host) && !/(^|\.)\d+$/.test(host);
  if (!hostFits || WILDCARDS.has(host) || !portFits) {
    throw new Problem(
      `--advertise ${text} is not a way to reach a machine. Give a name or an IP address, with :PORT if need be.`,
    );
  }
  return { host: host.toLowerCase(), port: port === undefined ? undefined : Number(port) };
}

/** The addresses come first, since they work without DNS. The name still works once DHCP has moved them. */
function ownAddresses(): Address[] {
  const addresses = Object.entries(networkInterfaces())
    .filter(([name]) => !LOCAL_INTERFACE.test(name))
    .flatMap(([, entries = []]) => entries.filter(({ internal, family }) => !internal && family === "IPv4"))
    .map(({ address }) => address);
  const name = HOST_NAME.test(hostname()) ? hostname().toLowerCase() : "localhost";
  return [...addresses, name].map((host) => ({ host }));
}

export function workOutAddresses(listen: string, advertise: string[] = []): Addresses {
  const local = WILDCARDS.get(listen) ?? listen;
  const given = advertise.flatMap((text) => text.split(/[\s,]+/).filter(Boolean)).map(parseAdvertised);
  const fallback = (): Address[] => (WILDCARDS.has(listen) ? ownAddresses() : [{ host: listen }]);
  const advertised = given.length > 0 ? given : fallback();
  return {
    loopback: listen === "localhost" || listen === "::1" || (isIP(listen) === 4 && listen.startsWith("127.")),
    certificateNames: [...advertised.map(({ host }) => host), local, "localhost", "127.0.0.1", "::1"],
    advertisedUrls: (port) => advertised.map((address) => urlOf("mqtts", address.host, address.port ?? port)),
    localUrl: (scheme, port) => urlOf(scheme, local, port),
  };
}
