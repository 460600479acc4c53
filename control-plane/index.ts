import type { Logger } from "pino";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { Audit } from "./access/audit.ts";
import { Keys } from "./access/keys.ts";
import { OpenConnections } from "./access/open-connections.ts";
import { type ConfiguredTokens, Tokens } from "./access/tokens.ts";
import { createApi } from "./api.ts";
import { type Endpoints, openCluster } from "./cluster/index.ts";
import type { DataFolder } from "./data-folder.ts";
import { LabelInheritance } from "./devices/inheritance.ts";
import { ConnectedHosts } from "./hosts/connected-hosts.ts";
import { Enrollment, type RegistrationMode } from "./hosts/enrollment.ts";
import type { HttpApp } from "./http/app.ts";
import type { Upgrade } from "./http/websocket.ts";
import { type DeviceRecord, deviceIndexes } from "./model/device.ts";
import { type HostRecord, hostIndexes } from "./model/host.ts";
import { Relay } from "./relay/relay.ts";
import { explainFailures } from "./requests/failures.ts";
import { stopping } from "./requests/freshness-gate.ts";
import { Runs } from "./reservations/runs.ts";
import { ReservationViews } from "./reservations/views.ts";
import { FleetPublisher } from "./sessions/fleet-publisher.ts";
import type { Database } from "./storage/database.ts";
import { EntityStore } from "./storage/entity-store.ts";
import { startTasks } from "./tasks/index.ts";
import type { Retention } from "./tasks/retention.ts";

const DRAIN_SPREAD_MS = 5000;

export interface ControlPlaneOptions {
  database: Database;
  folder: DataFolder;
  registration: RegistrationMode;
  heartbeatMs: number;
  retention: Retention;
  whereabouts: Endpoints;
  log: Logger;
}

export interface ControlPlane {
  gateway: Gateway;
  http: HttpApp;
  /** The WebSocket endpoint for consoles and forwarded ports. */
  streams: Upgrade;
  /** Stores the tokens of the server's own token file. Those already known are left as they are. */
  acceptTokens(configured: ConfiguredTokens, ttlSeconds: number): Promise<unknown>;
  /** The addresses of all the servers, this one's first. The listener hears whenever they change. */
  urls(): string[];
  onServers(listener: () => void): void;
  /** Call it once clients can connect. No deadline passes before. */
  startDeadlines(): void;
  /** Turns `/readyz`, and has `letGo` send the connections elsewhere. Requests that only wait for news end with it. */
  drain(letGo: (spreadMs: number) => Promise<void>): Promise<void>;
  /** `closeConnections` runs after the last background write has been stopped, and before all is marked offline. */
  stop(closeConnections: () => Promise<void>): Promise<void>;
}

/**
 * Creates the parts and connects them. `onChange` listeners run synchronously, in the order of their registration, which
 * is the order below. Two orders matter. `ConnectedHosts` comes before the scheduler in `startTasks`, which reads the
 * actors' copies of hosts and devices. `startTasks` fills the cache of open tasks before any later part reads it.
 */
export async function startControlPlane(options: ControlPlaneOptions): Promise<ControlPlane> {
  const { database, folder, registration, heartbeatMs, retention, whereabouts, log } = options;
  const { serverId } = database;
  const { certificate: ca, fingerprint } = folder.authority;
  const explain = explainFailures(log);

  const [hosts, devices] = await Promise.all([
    EntityStore.open<HostRecord>(database, "host", hostIndexes),
    EntityStore.open<DeviceRecord>(database, "device", deviceIndexes),
  ]);
  const inheritance = new LabelInheritance(hosts, devices);
  const cluster = await openCluster({ database, hosts, devices, inheritance, fingerprint, whereabouts, explain });
  const { roll, peers, gate } = cluster;
  const connectedHosts = new ConnectedHosts({ hosts, devices, serverId, roll, heartbeatMs, explain, log });
  const work = await startTasks({ database, hosts, devices, connectedHosts, peers, retention, explain });
  const connections = new OpenConnections(hosts);
  const [keys, tokens, audit] = await Promise.all([
    Keys.open(database, { connections, localAdmin: folder.localAdmin }),
    Tokens.open(database, hosts.collection),
    Audit.open(database, work.tasks.store),
  ]);
  const enrollment = new Enrollment(hosts, tokens, inheritance, registration);
  const views = new ReservationViews(work, keys);
  const runs = new Runs(work.tasks, explain);
  const relay = new Relay({ work, views, runs, keys, connectedHosts, roll, gate, ca, explain });
  const fleet = new FleetPublisher(work, gate, explain);
  const { gateway, http } = createApi(
    { keys, connectedHosts, connections, fleet, gate, explain },
    { ...options, cluster, work, inheritance, enrollment, tokens, audit, views, runs, relay },
  );

  await keys.addLocalAdmin(folder.admin);
  await cluster.join({ work, connectedHosts, keys, connections, fleet });

  return {
    gateway,
    http,
    streams: relay.upgrade,
    acceptTokens: (configured, ttlSeconds) => tokens.addAll(configured, ttlSeconds, "server"),
    urls: cluster.urls,
    onServers: (listener) => roll?.onAddresses(listener),
    startDeadlines: () => work.deadlines.start(),
    async drain(letGo) {
      gate.draining = true;
      roll?.retire();
      work.deadlines.stop();
      // Other servers must see each host disconnect, or they would refuse it as a duplicate. Alone, one write does.
      const alone = cluster.servers().length === 1;
      if (alone) connectedHosts.stop();
      await letGo(alone ? 0 : DRAIN_SPREAD_MS);
      gate.interruptAll(stopping());
    },
    async stop(closeConnections) {
      for (const part of [connectedHosts, runs, work]) part.stop();
      for (const store of [hosts, devices]) store.close();
      await closeConnections();
      await cluster.leave();
    },
  };
}
