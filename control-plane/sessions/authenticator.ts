import { ConnectionRefused } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Gateway, Peer, Session } from "../../schemas/protocol/gateway.ts";
import type { Credential } from "../../schemas/protocol/http.ts";
import type { Principal } from "../../schemas/protocol/topics.ts";
import type { Keys } from "../access/keys.ts";
import type { OpenConnections } from "../access/open-connections.ts";
import type { HostActor } from "../hosts/actor.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import { type HttpCaller, isHostId } from "../http/app.ts";
import type { Operator } from "../model/operator.ts";
import type { Explain } from "../requests/failures.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import { Mailbox } from "../requests/mailbox.ts";
import type { Routes } from "../requests/routes.ts";
import type { FleetPublisher } from "./fleet-publisher.ts";

export interface Entrances {
  keys: Keys;
  connectedHosts: ConnectedHosts;
  connections: OpenConnections;
  fleet: FleetPublisher;
  explain: Explain;
  gate: FreshnessGate;
}

/** What each kind of principal can call once it is connected. */
interface ScopeRoutes {
  openJoin(peer: Peer): Session;
  hostRoutes: Routes<HostActor>;
  controllerRoutes: Routes<Operator>;
}

/** The way in over MQTT. */
export function mqttGateway(entrances: Entrances, { openJoin, hostRoutes, controllerRoutes }: ScopeRoutes): Gateway {
  const { keys, connectedHosts, fleet, explain, gate } = entrances;
  const shared = { explain, gate, maxBytes: limits.mailboxBytes };
  const hostMailbox = { ...shared, routes: hostRoutes, callers: "host" as const };
  const controllerMailbox = { ...shared, routes: controllerRoutes, callers: "controller" as const };

  async function open(principal: Principal, peer: Peer): Promise<Session> {
    if (!gate.open) await gate.letIn();
    if (gate.draining) throw new ConnectionRefused("unavailable");
    if (principal.kind === "join") return openJoin(peer);
    if (principal.kind === "host") return connectedHosts.open(principal.hostId, principal.secret, peer, hostMailbox);
    const cut = (): void => peer.close("its credential has ended");
    const { operator, ended } = await keys.admit(principal.keyId, principal.secret, peer.address, cut);
    const mailbox = new Mailbox(controllerMailbox, peer, operator);
    return {
      receive: (operation, payload) => mailbox.receive(operation, payload),
      finish: () => mailbox.finish(),
      subscribed: (filters) => fleet.subscribe(peer, operator, filters),
      close() {
        fleet.leave(peer);
        ended();
      },
    };
  }

  return {
    open: (principal, peer) =>
      open(principal, peer).catch((error: unknown) => {
        throw error instanceof ConnectionRefused ? error : explain(error);
      }),
  };
}

/** The way in over HTTP. `close` is called if the credential is revoked before `ended` is. */
export async function admitOverHttp(
  { keys, connectedHosts, connections }: Entrances,
  { id, secret }: Credential,
  address: string,
  close: () => void,
): Promise<{ caller: HttpCaller; ended(): void }> {
  if (!isHostId(id)) {
    const { operator, ended } = await keys.admit(id, secret, address, close);
    return { caller: { kind: "controller", operator }, ended };
  }
  const ended = connections.add(id, close);
  try {
    await connectedHosts.verify(id, secret);
    return { caller: { kind: "host", hostId: id }, ended };
  } catch (error) {
    ended();
    throw error;
  }
}
