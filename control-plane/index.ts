import type { Logger } from "pino";
import type { Gateway } from "../schemas/gateway.ts";
import { formatJoinString } from "../schemas/join-string.ts";
import { isFinal } from "../schemas/task.ts";
import { Audit } from "./access/audit.ts";
import { guardedRoutes } from "./access/guard.ts";
import { keyOperations } from "./access/key-operations.ts";
import { Keys } from "./access/keys.ts";
import { OpenConnections } from "./access/open-connections.ts";
import { tokenOperations } from "./access/token-operations.ts";
import { type ConfiguredTokens, Tokens } from "./access/tokens.ts";
import { dashboardRoutes } from "./dashboard/serve.ts";
import type { DataFolder } from "./data-folder.ts";
import { LabelInheritance } from "./devices/inheritance.ts";
import { operatorDeviceOperations } from "./devices/operations.ts";
import { type DeviceRecord, deviceIndexes, deviceView } from "./devices/record.ts";
import { admitOverHttp, type Entrances, mqttGateway } from "./entrances.ts";
import { fileRoutes } from "./files/routes.ts";
import { Fleet } from "./fleet.ts";
import type { HostActor } from "./hosts/actor.ts";
import { ConnectedHosts } from "./hosts/connected-hosts.ts";
import { Enrollment, type RegistrationMode } from "./hosts/enrollment.ts";
import { hostOperations } from "./hosts/host-operations.ts";
import { joinSessions } from "./hosts/join-session.ts";
import { operatorHostOperations } from "./hosts/operations.ts";
import { type HostRecord, hostIndexes, hostView } from "./hosts/record.ts";
import { type HttpApp, httpApp } from "./http/app.ts";
import { operationRoutes } from "./http/operations.ts";
import { insightOperations } from "./insight/operations.ts";
import { explainFailures } from "./requests/failures.ts";
import { routesFor } from "./requests/routes.ts";
import type { Database } from "./storage/database.ts";
import { EntityStore } from "./storage/entity-store.ts";
import { startTasks } from "./tasks/index.ts";
import { leaseOperations } from "./tasks/lease-operations.ts";
import { operatorTaskOperations } from "./tasks/operations.ts";
import { taskView, UNFINISHED } from "./tasks/record.ts";
import type { Retention } from "./tasks/retention.ts";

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
  /** Stores the tokens of the server's own token file. Those already known are left as they are. */
  acceptTokens(configured: ConfiguredTokens, ttlSeconds: number): Promise<unknown>;
  /** `closeConnections` runs after the last background write has been stopped, and before all is marked offline. */
  stop(closeConnections: () => Promise<void>): Promise<void>;
}

/** Wires the stores, actors and operations together, and picks up from whatever the database holds. */
export async function startControlPlane(options: ControlPlaneOptions): Promise<ControlPlane> {
  const { database, folder, registration, heartbeatMs, retention, whereabouts, log } = options;
  const { serverId, authority, localAdmin } = folder;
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
  const connectedHosts = new ConnectedHosts({ hosts, devices, serverId, heartbeatMs, explain, log });
  const [tokens, work] = await Promise.all([
    Tokens.open(database, hostCollection),
    startTasks({ database, hosts, devices, retention, explain }),
  ]);
  const audit = await Audit.open(database, work.tasks.store);

  hosts.onChange(({ _id, state }) => {
    if (state.admission === "revoked") connections.cut(_id);
  });
  work.tasks.onChange(({ _id: task_id, stopping, lease }, before) => {
    if (!stopping || before?.stopping || !lease) return;
    connectedHosts.actorOf(lease.host_id)?.send({ type: "cancel", task_id, lease_id: lease.lease_id });
  });

  const fleet = new Fleet(explain);
  fleet.publish("hosts", hosts, hostView);
  fleet.publish("devices", devices, deviceView);
  fleet.publish("tasks", work.tasks.store, taskView, { is: ({ state }) => isFinal(state), unless: UNFINISHED });

  const joinString = (token?: string): string =>
    formatJoinString({ urls: whereabouts().urls, fingerprint: authority.fingerprint, token });
  const entrances: Entrances = {
    keys,
    connectedHosts,
    connections,
    fleet,
    explain,
    openJoin: joinSessions(new Enrollment(hosts, tokens, inheritance, registration), explain, log),
    hostRoutes: routesFor<"host", HostActor>(
      "host",
      {
        "server/info": () => ({ http_port: whereabouts().httpPort }),
        ...hostOperations(devices),
        ...leaseOperations(work),
      },
      ["heartbeat", "rotate"],
    ),
    controllerRoutes: guardedRoutes(
      {
        "server/info": () => ({
          urls: whereabouts().urls,
          join: joinString(),
          registration,
          http_port: whereabouts().httpPort,
        }),
        ...tokenOperations(tokens, hosts, joinString),
        ...keyOperations(keys, () => ({ ...whereabouts(), ca: authority.certificate })),
        "audit/list": (request) => audit.list(request),
        ...operatorHostOperations(hosts, inheritance),
        ...operatorDeviceOperations(hosts, devices, inheritance),
        ...operatorTaskOperations(work),
        ...insightOperations({ ...work, keys, audit }),
      },
      audit,
    ),
  };

  const http = httpApp({
    authenticate: (...request) => admitOverHttp(entrances, ...request),
    databaseReachable: () => database.reachable(),
    explain,
  })
    .route("/", operationRoutes(entrances.controllerRoutes, keys))
    .route("/", dashboardRoutes())
    .route("/", fileRoutes(work.tasks, work.files));

  await Promise.all([keys.addLocalAdmin(folder.admin), connectedHosts.markAllOffline("the server restarted")]);
  await inheritance.finishInterrupted();

  return {
    gateway: mqttGateway(entrances),
    http,
    acceptTokens: (configured, ttlSeconds) => tokens.addAll(configured, ttlSeconds, "server"),
    async stop(closeConnections) {
      connectedHosts.stop();
      work.stop();
      hosts.close();
      devices.close();
      await closeConnections();
      // If this cannot be stored now, the next start does it.
      if (await database.reachable()) await connectedHosts.markAllOffline("the server stopped").catch(explain);
    },
  };
}
