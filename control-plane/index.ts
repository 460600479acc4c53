import type { Logger } from "pino";
import type { ServerAddress } from "../schemas/entities/fleet.ts";
import { isFinal } from "../schemas/entities/task.ts";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { formatJoinString } from "../schemas/protocol/join-string.ts";
import { Audit } from "./access/audit.ts";
import { guardedRoutes } from "./access/guard.ts";
import { keyOperations } from "./access/key-operations.ts";
import { Keys } from "./access/keys.ts";
import { OpenConnections } from "./access/open-connections.ts";
import { tokenOperations } from "./access/token-operations.ts";
import { type ConfiguredTokens, Tokens } from "./access/tokens.ts";
import { joinCluster } from "./cluster/index.ts";
import { Membership } from "./cluster/membership.ts";
import { ClusterPeers } from "./cluster/peers.ts";
import type { DataFolder } from "./data-folder.ts";
import { LabelInheritance } from "./devices/inheritance.ts";
import { operatorDeviceOperations } from "./devices/operations.ts";
import type { HostActor } from "./hosts/actor.ts";
import { ConnectedHosts } from "./hosts/connected-hosts.ts";
import { Enrollment, type RegistrationMode } from "./hosts/enrollment.ts";
import { hostOperations } from "./hosts/host-operations.ts";
import { markOffline } from "./hosts/mark-offline.ts";
import { operatorHostOperations } from "./hosts/operations.ts";
import { type HttpApp, httpApp } from "./http/app.ts";
import { dashboardRoutes } from "./http/dashboard.ts";
import { fileRoutes } from "./http/files.ts";
import { operationRoutes } from "./http/operations.ts";
import type { Upgrade } from "./http/websocket.ts";
import { type DeviceRecord, deviceIndexes, deviceView } from "./model/device.ts";
import { type HostRecord, hostIndexes, hostView } from "./model/host.ts";
import { UNFINISHED } from "./model/work.ts";
import { taskView } from "./model/work-views.ts";
import { metricsRoutes } from "./monitoring/metrics.ts";
import { insightOperations } from "./monitoring/operations.ts";
import { Traffic } from "./monitoring/traffic.ts";
import { explainFailures } from "./requests/failures.ts";
import { FreshnessGate, stopping } from "./requests/freshness-gate.ts";
import { routesFor } from "./requests/routes.ts";
import { startReservations } from "./reservations/index.ts";
import { offerWithdrawal } from "./scheduling/offers.ts";
import { admitOverHttp, type Entrances, mqttGateway } from "./sessions/authenticator.ts";
import { FleetPublisher } from "./sessions/fleet-publisher.ts";
import { joinSessions } from "./sessions/join-session.ts";
import type { Database } from "./storage/database.ts";
import { EntityStore } from "./storage/entity-store.ts";
import { sendCancellations } from "./tasks/cancellations.ts";
import { startTasks } from "./tasks/index.ts";
import { leaseOperations } from "./tasks/lease-operations.ts";
import { operatorTaskOperations } from "./tasks/operations.ts";
import type { Retention } from "./tasks/retention.ts";

const DRAIN_SPREAD_MS = 5000;

export interface ControlPlaneOptions {
  database: Database;
  folder: DataFolder;
  registration: RegistrationMode;
  heartbeatMs: number;
  retention: Retention;
  /** How others reach the server. It is asked for only once the server listens. */
  whereabouts(): { urls: string[]; httpPort: number; plainHttp: boolean };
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

/** Wires the stores, actors and operations together, and picks up from whatever the database holds. */
export async function startControlPlane(options: ControlPlaneOptions): Promise<ControlPlane> {
  const { database, folder, registration, heartbeatMs, retention, whereabouts, log } = options;
  const { authority, localAdmin } = folder;
  const { serverId } = database;
  const explain = explainFailures(log);
  const connections = new OpenConnections();
  const [hostCollection, deviceCollection, keys] = await Promise.all([
    database.collection<HostRecord>("hosts", hostIndexes),
    database.collection<DeviceRecord>("devices", deviceIndexes),
    Keys.open(database, { connections, localAdmin }),
  ]);
  const hosts = new EntityStore(database, hostCollection, "host");
  const devices = new EntityStore(database, deviceCollection, "device");
  const inheritance = new LabelInheritance(hosts, devices);
  const address = (): ServerAddress => ({ urls: whereabouts().urls, http_port: whereabouts().httpPort });
  const release = (serverIds: string[]): Promise<unknown> =>
    Promise.all([markOffline(hosts, devices, "its server is gone", serverIds), inheritance.finishInterrupted()]);
  const roll = database.shared
    ? await Membership.open(database, { fingerprint: authority.fingerprint, address, release, explain })
    : undefined;
  const peers = roll && new ClusterPeers(roll, hosts, explain);
  const gate = new FreshnessGate(roll);
  const servers = (): ServerAddress[] => [address(), ...(roll?.addresses.slice(1) ?? [])];
  const urls = (): string[] => [...new Set(servers().flatMap((server) => server.urls))];
  const connectedHosts = new ConnectedHosts({ hosts, devices, serverId, roll, heartbeatMs, explain, log });
  const [tokens, work] = await Promise.all([
    Tokens.open(database, hostCollection),
    startTasks({
      database,
      hosts,
      devices,
      retention,
      explain,
      peers,
    }),
  ]);
  const audit = await Audit.open(database, work.tasks.store);

  hosts.onChange(({ _id, state }) => {
    if (state.admission === "revoked") connections.cut(_id);
  });
  const stopCancellations = sendCancellations(work.tasks, connectedHosts);
  const withdrawOffers = offerWithdrawal(work.tasks);

  const reservations = startReservations({
    work,
    keys,
    connectedHosts,
    gate,
    explain,
    ca: authority.certificate,
    serverOf: (host) => roll?.live(host.server_id),
    httpPort: () => whereabouts().httpPort,
  });

  const fleet = new FleetPublisher(gate, explain);
  fleet.publish("hosts", hosts, hostView);
  fleet.publish("devices", devices, deviceView);
  fleet.publish("tasks", work.tasks.store, taskView, { is: ({ state }) => isFinal(state), unless: UNFINISHED });

  const joinString = (token?: string): string =>
    formatJoinString({ urls: urls(), fingerprint: authority.fingerprint, token });
  const entrances: Entrances = {
    keys,
    connectedHosts,
    connections,
    fleet,
    explain,
    gate,
    openJoin: joinSessions(new Enrollment(hosts, tokens, inheritance, registration), gate, explain, log),
    hostRoutes: routesFor<"host", HostActor>(
      "host",
      {
        "server/info": () => ({ http_port: whereabouts().httpPort }),
        ...hostOperations(devices),
        ...leaseOperations(work),
        ...reservations.hostOperations,
      },
      ["heartbeat", "rotate"],
    ),
    controllerRoutes: guardedRoutes(
      {
        "server/info": () => ({
          urls: urls(),
          servers: servers(),
          join: joinString(),
          registration,
          http_port: whereabouts().httpPort,
          time: new Date().toISOString(),
        }),
        ...tokenOperations(tokens, hosts, joinString),
        ...keyOperations(
          keys,
          () => ({ ...whereabouts(), urls: urls(), ca: authority.certificate }),
          reservations.endAllOf,
        ),
        "audit/list": (request) => audit.list(request),
        ...operatorHostOperations(hosts, inheritance, withdrawOffers),
        ...operatorDeviceOperations(hosts, devices, inheritance, withdrawOffers),
        ...operatorTaskOperations({ ...work, ...reservations.forTasks }),
        ...reservations.controllerOperations,
        ...insightOperations({ ...work, keys, audit, tokens }),
      },
      audit,
    ),
  };

  const traffic = new Traffic(work.tasks);
  traffic.meterRoutes("host", entrances.hostRoutes);
  traffic.meterRoutes("controller", entrances.controllerRoutes);

  const http = httpApp({
    authenticate: (...request) => admitOverHttp(entrances, ...request),
    databaseReachable: () => database.reachable(),
    gate,
    explain,
  })
    .route("/", metricsRoutes({ database, work, keys, traffic }))
    .route("/", operationRoutes(entrances.controllerRoutes, keys, gate))
    .route("/", dashboardRoutes())
    .route("/", fileRoutes(work.tasks, work.files));

  await keys.addLocalAdmin(folder.admin);
  const leaveCluster =
    roll &&
    peers &&
    (await joinCluster({ database, roll, peers, work, connectedHosts, keys, connections, fleet, explain }));
  if (!roll) await markOffline(hosts, devices, "the server restarted");
  await inheritance.finishInterrupted();

  return {
    gateway: traffic.meterGateway(mqttGateway(entrances)),
    http,
    streams: reservations.upgrade,
    acceptTokens: (configured, ttlSeconds) => tokens.addAll(configured, ttlSeconds, "server"),
    urls,
    onServers: (listener) => roll?.onAddresses(listener),
    startDeadlines: work.startDeadlines,
    async drain(letGo) {
      gate.draining = true;
      roll?.retire();
      work.stopDeadlines();
      // Other servers must see each host go, or they would take it for a twin. With none, one write covers them all.
      const alone = servers().length === 1;
      if (alone) connectedHosts.stop();
      await letGo(alone ? 0 : DRAIN_SPREAD_MS);
      gate.interruptAll(stopping());
    },
    async stop(closeConnections) {
      connectedHosts.stop();
      reservations.stop();
      stopCancellations();
      work.stop();
      hosts.close();
      devices.close();
      await closeConnections();
      await leaveCluster?.();
      // If this cannot be stored now, another server or the next start does it.
      if (!(await database.reachable())) return;
      await markOffline(hosts, devices, "the server stopped", [serverId])
        .then(() => roll?.leave())
        .catch(explain);
    },
  };
}
