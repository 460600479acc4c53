import type { Logger } from "pino";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { formatJoinString } from "../schemas/protocol/join-string.ts";
import type { Audit } from "./access/audit.ts";
import { guardedRoutes } from "./access/guard.ts";
import { keyOperations } from "./access/key-operations.ts";
import type { Keys } from "./access/keys.ts";
import { tokenOperations } from "./access/token-operations.ts";
import type { Tokens } from "./access/tokens.ts";
import type { Cluster, Endpoints } from "./cluster/index.ts";
import type { DataFolder } from "./data-folder.ts";
import type { LabelInheritance } from "./devices/inheritance.ts";
import { operatorDeviceOperations } from "./devices/operations.ts";
import type { HostActor } from "./hosts/actor.ts";
import type { Enrollment, RegistrationMode } from "./hosts/enrollment.ts";
import { hostOperations } from "./hosts/host-operations.ts";
import { operatorHostOperations } from "./hosts/operations.ts";
import { type HttpApp, httpApp } from "./http/app.ts";
import { dashboardRoutes } from "./http/dashboard.ts";
import { fileRoutes } from "./http/files.ts";
import { operationRoutes } from "./http/operations.ts";
import type { Operator } from "./model/operator.ts";
import { metricsRoutes } from "./monitoring/metrics.ts";
import { insightOperations } from "./monitoring/operations.ts";
import { Traffic } from "./monitoring/traffic.ts";
import type { Relay } from "./relay/relay.ts";
import type { Routes } from "./requests/routes.ts";
import { routesFor } from "./requests/routes.ts";
import { endReservationsOf, reservationOperations } from "./reservations/operations.ts";
import type { Runs } from "./reservations/runs.ts";
import type { ReservationViews } from "./reservations/views.ts";
import { offerWithdrawal } from "./scheduling/offers.ts";
import { admitOverHttp, type Entrances, mqttGateway } from "./sessions/authenticator.ts";
import { joinSessions } from "./sessions/join-session.ts";
import type { Database } from "./storage/database.ts";
import type { TaskServices } from "./tasks/index.ts";
import { leaseOperations } from "./tasks/lease-operations.ts";
import { operatorTaskOperations } from "./tasks/operations.ts";

interface ApiParts {
  database: Database;
  folder: DataFolder;
  registration: RegistrationMode;
  whereabouts: Endpoints;
  log: Logger;
  cluster: Cluster;
  work: TaskServices;
  inheritance: LabelInheritance;
  enrollment: Enrollment;
  tokens: Tokens;
  audit: Audit;
  views: ReservationViews;
  runs: Runs;
  relay: Relay;
}

function routesForHosts({ work, runs, whereabouts }: ApiParts): Routes<HostActor> {
  return routesFor<"host", HostActor>(
    "host",
    {
      "server/info": () => ({ http_port: whereabouts().httpPort }),
      ...hostOperations(work.devices),
      ...leaseOperations(work),
      "reservations/claim": async (request, actor) => ({ assignment: await runs.claim(request, actor) }),
    },
    ["heartbeat", "rotate"],
  );
}

function routesForControllers(keys: Keys, parts: ApiParts): Routes<Operator> {
  const { folder, registration, whereabouts, cluster, work, inheritance, tokens, audit, views, runs, relay } = parts;
  const { certificate: ca, fingerprint } = folder.authority;
  const { hosts, devices } = work;
  const joinString = (token?: string): string => formatJoinString({ urls: cluster.urls(), fingerprint, token });
  const withdrawOffers = offerWithdrawal(work.tasks);
  return guardedRoutes(
    {
      "server/info": () => ({
        urls: cluster.urls(),
        servers: cluster.servers(),
        join: joinString(),
        registration,
        http_port: whereabouts().httpPort,
        time: new Date().toISOString(),
      }),
      ...tokenOperations(tokens, hosts, joinString),
      ...keyOperations(
        keys,
        () => ({ ...whereabouts(), urls: cluster.urls(), ca }),
        (keyId, by) => endReservationsOf(work, keyId, by),
      ),
      "audit/list": (request) => audit.list(request),
      ...operatorHostOperations(hosts, inheritance, withdrawOffers),
      ...operatorDeviceOperations(hosts, devices, inheritance, withdrawOffers),
      ...operatorTaskOperations({ ...work, reservations: views }),
      ...reservationOperations(work, views, runs.watchers),
      "streams/locate": async ({ task_id }, operator) => ({
        places: [...(await relay.locate(task_id, operator)), { host: null, http_port: whereabouts().httpPort }],
      }),
      ...insightOperations({ ...work, keys, audit, tokens }),
    },
    audit,
  );
}

/** Gives every operation its handler, and serves them over MQTT and HTTP. */
export function createApi(entrances: Entrances, parts: ApiParts): { gateway: Gateway; http: HttpApp } {
  const { keys, gate, explain } = entrances;
  const { database, work, enrollment, log } = parts;
  const traffic = new Traffic(work.tasks);
  const hostRoutes = traffic.meterRoutes("host", routesForHosts(parts));
  const controllerRoutes = traffic.meterRoutes("controller", routesForControllers(keys, parts));
  const openJoin = joinSessions(enrollment, gate, explain, log);
  const gateway = traffic.meterGateway(mqttGateway(entrances, { openJoin, hostRoutes, controllerRoutes }));
  const http = httpApp({
    authenticate: (...request) => admitOverHttp(entrances, ...request),
    databaseReachable: () => database.reachable(),
    gate,
    explain,
  })
    .route("/", metricsRoutes({ database, work, keys, traffic }))
    .route("/", operationRoutes(controllerRoutes, keys, gate))
    .route("/", dashboardRoutes())
    .route("/", fileRoutes(work.tasks, work.files));
  return { gateway, http };
}
