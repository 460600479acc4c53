import { ConnectionRefused } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Gateway, MqttConnection, MqttSession } from "../../schemas/protocol/gateway.ts";
import type { Credential } from "../../schemas/protocol/http.ts";
import type { Principal } from "../../schemas/protocol/topics.ts";
import type { Keys } from "../access/keys.ts";
import type { OpenConnections } from "../access/open-connections.ts";
import type { HostActor } from "../hosts/actor.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { AuthenticatedCaller } from "../http/app.ts";
import { isHostId } from "../http/app.ts";
import type { Operator } from "../model/operator.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import { Mailbox } from "../requests/mailbox.ts";
import type { Routes } from "../requests/routes.ts";
import type { FleetPublisher } from "./fleet-publisher.ts";

export interface AuthenticatorParts {
  keys: Keys;
  connectedHosts: ConnectedHosts;
  connections: OpenConnections;
  publisher: FleetPublisher;
  handleError: ErrorHandler;
  freshness: FreshnessGate;
}

/** What each kind of principal can call once it is connected. */
interface ScopeRoutes {
  openJoin(connection: MqttConnection): MqttSession;
  hostRoutes: Routes<HostActor>;
  controllerRoutes: Routes<Operator>;
}

/** Authenticates an MQTT connection, and opens the session for its kind of principal. */
export function mqttGateway(
  parts: AuthenticatorParts,
  { openJoin, hostRoutes, controllerRoutes }: ScopeRoutes,
): Gateway {
  const { keys, connectedHosts, publisher, handleError, freshness } = parts;
  const shared = { handleError, freshness, maxBytes: limits.mailboxBytes };
  const hostMailbox = { ...shared, routes: hostRoutes, callers: "host" as const };
  const controllerMailbox = { ...shared, routes: controllerRoutes, callers: "controller" as const };

  async function open(principal: Principal, connection: MqttConnection): Promise<MqttSession> {
    if (!freshness.isFresh) await freshness.requireFresh();
    if (freshness.draining) throw new ConnectionRefused("unavailable");
    if (principal.kind === "join") return openJoin(connection);
    if (principal.kind === "host")
      return connectedHosts.open(principal.hostId, principal.secret, connection, hostMailbox, principal.ids);
    const cut = (): void => connection.close("its credential has ended");
    const { operator, release } = await keys.authenticate(principal.keyId, principal.secret, connection.address, cut);
    const mailbox = new Mailbox(controllerMailbox, connection, operator);
    return {
      receive: (operation, payload) => mailbox.receive(operation, payload),
      finish: () => mailbox.finish(),
      subscribed: (filters) => publisher.subscribe(connection, operator, filters),
      close() {
        publisher.leave(connection);
        release();
      },
    };
  }

  return {
    open: (principal, connection) =>
      open(principal, connection).catch((error: unknown) => {
        throw error instanceof ConnectionRefused ? error : handleError(error);
      }),
  };
}

/** Authenticates an HTTP request. Until `release` is called, `close` is called if the credential is revoked. */
export async function authenticateHttp(
  { keys, connectedHosts, connections }: AuthenticatorParts,
  { id, secret }: Credential,
  address: string,
  close: () => void,
): Promise<AuthenticatedCaller> {
  if (!isHostId(id)) {
    const { operator, release } = await keys.authenticate(id, secret, address, close);
    return { caller: { kind: "controller", operator }, release };
  }
  const release = connections.add(id, close);
  try {
    await connectedHosts.verify(id, secret);
    return { caller: { kind: "host", hostId: id }, release };
  } catch (error) {
    release();
    throw error;
  }
}
