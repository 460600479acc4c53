const ROOT = "muster/v1/";

export const FLEET_ROOT = `${ROOT}fleet/`;
export const FLEET_SYNCED = `${FLEET_ROOT}synced`;

/**
 * Random ids that an agent keeps in memory alone: this connection's, and that of its last. A copy of its disk cannot
 * know them, so a server replaces the connection that is named without probing it.
 */
export interface ConnectionIds {
  id: string;
  replaces?: string | undefined;
}

/** Who a connection acts for. It is fixed at CONNECT and decides every topic that the connection may touch. */
export type Principal =
  | { kind: "join"; clientId: string }
  | { kind: "host"; clientId: string; hostId: string; secret: string; ids?: ConnectionIds }
  | { kind: "controller"; clientId: string; keyId: string; secret: string };

export type Scope = Principal["kind"];
export type FleetKind = "hosts" | "devices" | "tasks";

const scopeFolders: Record<Scope, string> = { join: "join", host: "hosts", controller: "controllers" };
const JOIN_CLIENT_ID = /^join-[A-Za-z0-9]{16,64}$/;
const ACCOUNT_CLIENT_ID = /^(\w{1,64})(-[\w-]{0,128})?$/;
const USERNAME = /^(\w+)(?:\/(\w{16,64})(?:\/(\w{16,64}))?)?$/;

/** `ACCOUNT`, which a host may follow with `/ID` or `/ID/REPLACES`. */
export function formatUsername(account: string, ids?: ConnectionIds): string {
  return [account, ids?.id, ids?.replaces].filter(Boolean).join("/");
}

/** Reads a CONNECT packet's claim. The client id must name the same account as the username. */
export function claimedPrincipal(clientId: string, username?: string, secret?: string): Principal | undefined {
  if (!username) return JOIN_CLIENT_ID.test(clientId) ? { kind: "join", clientId } : undefined;
  const [, account, suffix] = ACCOUNT_CLIENT_ID.exec(clientId) ?? [];
  const [, named, id, replaces] = USERNAME.exec(username) ?? [];
  if (!account || account !== named || !secret) return undefined;
  if (suffix) return id ? undefined : { kind: "controller", clientId, keyId: account, secret };
  return { kind: "host", clientId, hostId: account, secret, ...(id && { ids: { id, replaces } }) };
}

/** The prefix of every request, reply and event topic of one connection. */
export function scopePrefix(scope: Scope, clientId: string): string {
  return `${ROOT}${scopeFolders[scope]}/${clientId}/`;
}

/** Under a connection's prefix: where the server says that a long request is still arriving. */
export const RECEIVING = "receiving";

export function fleetTopic(kind: FleetKind, id: string): string {
  return `${FLEET_ROOT}${kind}/${id}`;
}

/** Where the server says that an entity which it has sent was deleted, or has left the key's pools. */
export function goneTopic(kind: FleetKind, id: string): string {
  return `${FLEET_ROOT}gone/${kind}/${id}`;
}

/** The kind of entity that a fleet topic carries, or undefined for any other topic. */
export function fleetKindOf(topic: string): FleetKind | undefined {
  const end = topic.indexOf("/", FLEET_ROOT.length);
  return topic.startsWith(FLEET_ROOT) && end > 0 ? (topic.slice(FLEET_ROOT.length, end) as FleetKind) : undefined;
}

/** MQTT's wildcard rule: `+` is one level, and a final `#` is the rest, the parent level included. */
export function filterMatches(filter: string, topic: string): boolean {
  if (filter === topic) return true;
  const levels = topic.split("/");
  const pattern = filter.split("/");
  for (const [index, level] of pattern.entries()) {
    if (level === "#") return true;
    if (index >= levels.length || (level !== "+" && level !== levels[index])) return false;
  }
  return pattern.length === levels.length;
}

/** Which entities of a kind a subscription covers: all of them, the one with this id, or none. */
export function fleetCoverage(filter: string, kind: FleetKind): { id?: string } | undefined {
  const id = filter.slice(FLEET_ROOT.length).split("/")[1];
  if (id === undefined || id === "+" || id === "#") {
    return filterMatches(filter, fleetTopic(kind, "*")) ? {} : undefined;
  }
  return filterMatches(filter, fleetTopic(kind, id)) ? { id } : undefined;
}
