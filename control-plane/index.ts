import type { Gateway } from "../schemas/protocol/gateway.ts";
import { Audit } from "./access/audit.ts";
import { enforceKeyExpiry } from "./access/key-expiry.ts";
import { Keys } from "./access/keys.ts";
import { OpenConnections } from "./access/open-connections.ts";
import { type ConfiguredTokens, Tokens } from "./access/tokens.ts";
import { type ApiOptions, createApi } from "./api.ts";
import { Authorities } from "./ca/authorities.ts";
import { CaHolders } from "./ca/holders.ts";
import { openCluster } from "./cluster/index.ts";
import { LabelInheritance } from "./devices/label-inheritance.ts";
import { ConnectedHosts } from "./hosts/connected-hosts.ts";
import { HostEnrollment } from "./hosts/enrollment.ts";
import { LastHeard } from "./hosts/last-heard.ts";
import type { HttpApp } from "./http/app.ts";
import type { Upgrade } from "./http/websocket.ts";
import { type DeviceRecord, deviceAudience, deviceIndexes } from "./model/device.ts";
import { type HostRecord, hostAudience, hostIndexes } from "./model/host.ts";
import { watchDisk } from "./monitoring/disk-watch.ts";
import { Relay } from "./relay/relay.ts";
import { createErrorHandler } from "./requests/error-handler.ts";
import { stoppingError } from "./requests/freshness-gate.ts";
import { endReservationsOf } from "./reservations/operations.ts";
import { Runs } from "./reservations/runs.ts";
import { ReservationViews } from "./reservations/views.ts";
import { FleetPublisher } from "./sessions/fleet-publisher.ts";
import { DiskSpace } from "./storage/disk-space.ts";
import { EntityStore } from "./storage/entity-store.ts";
import { startTasks } from "./tasks/index.ts";
import type { Retention } from "./tasks/retention.ts";

const DRAIN_SPREAD_MS = 5000;

export interface ControlPlaneOptions extends ApiOptions {
  heartbeatMs: number;
  retention: Retention;
  /** The data folder, if the database is a private mongod in it. */
  mongodDataDir: string | undefined;
}

export interface ControlPlane {
  gateway: Gateway;
  authorities: Authorities;
  http: HttpApp;
  /** The WebSocket endpoint for consoles and forwarded ports. */
  streams: Upgrade;
  /** Stores the tokens of the server's own token file. Those already known are left as they are. */
  acceptTokens(configured: ConfiguredTokens, ttlSeconds: number): Promise<unknown>;
  /** The URLs of all the servers, this one's first. The listener is called whenever they change. */
  urls(): string[];
  onServers(listener: () => void): void;
  /** Call it once clients can connect. No deadline passes before. */
  startDeadlines(): void;
  /** Makes `/readyz` fail, has `disconnectAll` send the clients to other servers, and then ends long polls. */
  drain(disconnectAll: (spreadMs: number) => Promise<void>): Promise<void>;
  /** `closeConnections` runs after the last background write has been stopped, and before all is marked offline. */
  stop(closeConnections: () => Promise<void>): Promise<void>;
}

/**
 * Creates the parts and connects them. `onChange` listeners run synchronously, in the order of their registration, which
 * is the order below. Two orders matter. `ConnectedHosts` comes before the scheduler in `startTasks`, which reads the
 * actors' copies of hosts and devices. `startTasks` fills the cache of open tasks before any later part reads it.
 */
export async function startControlPlane(options: ControlPlaneOptions): Promise<ControlPlane> {
  const { database, folder, registration, heartbeatMs, retention, endpoints, log } = options;
  const { serverId } = database;
  const diskSpace = new DiskSpace(database.longRunning, {
    dataDir: options.mongodDataDir,
    replicated: database.shared,
  });
  const handleError = createErrorHandler(log, () => diskSpace.explainOutage());

  const [hosts, devices] = await Promise.all([
    EntityStore.open<HostRecord>(database, "host", hostIndexes, hostAudience),
    EntityStore.open<DeviceRecord>(database, "device", deviceIndexes, deviceAudience),
  ]);
  const [authorities, holders] = await Promise.all([Authorities.open(database, folder, log), CaHolders.open(database)]);
  const inheritance = new LabelInheritance(hosts, devices);
  const lastHeard = await LastHeard.open(database);
  const cluster = await openCluster({
    database,
    hosts,
    devices,
    lastHeard,
    inheritance,
    authorities,
    endpoints,
    handleError,
  });
  const { membership, otherServers, freshness } = cluster;
  const connectedHosts = new ConnectedHosts({
    hosts,
    devices,
    lastHeard,
    serverId,
    membership,
    heartbeatMs,
    handleError,
    log,
  });
  const taskOptions = { database, diskSpace, hosts, devices, connectedHosts, otherServers, retention, handleError };
  const work = await startTasks(taskOptions);
  const connections = new OpenConnections(hosts);
  const [keys, tokens, audit] = await Promise.all([
    Keys.open(database, { connections, freshness, localAdmin: folder.localAdmin }),
    Tokens.open(database, hosts.collection),
    Audit.open(database, work.tasks.store),
  ]);
  const enrollment = new HostEnrollment(hosts, tokens, inheritance, registration);
  const views = new ReservationViews(work, keys);
  const runs = new Runs(work.tasks, handleError);
  const relay = new Relay({ work, views, runs, keys, connectedHosts, membership, freshness, authorities, handleError });
  const publisher = new FleetPublisher(work, freshness, handleError);
  const { gateway, http } = createApi(
    { keys, connectedHosts, connections, publisher, freshness, handleError },
    {
      ...options,
      diskSpace,
      authorities,
      holders,
      cluster,
      lastHeard,
      work,
      inheritance,
      enrollment,
      tokens,
      audit,
      views,
      runs,
      relay,
    },
  );

  await keys.addLocalAdmin(folder.admin);
  // The server itself keeps admin.json up to date.
  await authorities.follow(async (inForce) => {
    const admin = inForce.length > 1 && ((await folder.localAdmin()) ?? folder.admin);
    if (admin) await holders.record(admin.key_id, inForce.at(-1)?.fingerprint ?? null);
  });
  await cluster.join({ work, connectedHosts, keys, authorities, connections, publisher });
  const stopWatchingDisk = watchDisk(diskSpace, log);
  const stopExpiringKeys = enforceKeyExpiry(keys, (keyId) => endReservationsOf(work, keyId, "server"), handleError);

  return {
    gateway,
    authorities,
    http,
    streams: relay.upgrade,
    acceptTokens: (configured, ttlSeconds) => tokens.addAll(configured, ttlSeconds, "server"),
    urls: cluster.urls,
    onServers: (listener) => membership?.onAddresses(listener),
    startDeadlines: () => work.deadlines.start(),
    async drain(disconnectAll) {
      freshness.draining = true;
      membership?.retire();
      work.deadlines.stop();
      // Other servers must see each host disconnect, or they would refuse it as a duplicate. Alone, one write does.
      const alone = cluster.servers().length === 1;
      if (alone) connectedHosts.stop();
      await disconnectAll(alone ? 0 : DRAIN_SPREAD_MS);
      freshness.interruptAll(stoppingError());
    },
    async stop(closeConnections) {
      stopWatchingDisk();
      stopExpiringKeys();
      for (const part of [authorities, connectedHosts, runs, work]) part.stop();
      for (const store of [hosts, devices]) store.close();
      await closeConnections();
      await cluster.leave();
    },
  };
}
