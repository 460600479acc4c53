import type { Logger } from "pino";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { formatJoinString } from "../schemas/protocol/join-string.ts";
import { SUCCESSIONS_PATH } from "../schemas/protocol/succession.ts";
import type { Audit } from "./access/audit.ts";
import { keyOperations } from "./access/key-operations.ts";
import type { Keys } from "./access/keys.ts";
import { guardedRoutes } from "./access/role-checks.ts";
import { tokenOperations } from "./access/token-operations.ts";
import type { Tokens } from "./access/tokens.ts";
import type { Authorities } from "./ca/authorities.ts";
import { heartbeatWithCa } from "./ca/handover.ts";
import type { CaHolders } from "./ca/holders.ts";
import { caOperations, rotationConcern } from "./ca/operations.ts";
import type { Cluster, Endpoints } from "./cluster/index.ts";
import type { DataFolder } from "./data-folder.ts";
import type { LabelInheritance } from "./devices/label-inheritance.ts";
import { operatorDeviceOperations } from "./devices/operations.ts";
import type { HostActor } from "./hosts/actor.ts";
import { agentOperations } from "./hosts/agent-operations.ts";
import type { HostEnrollment, RegistrationMode } from "./hosts/enrollment.ts";
import type { LastHeard } from "./hosts/last-heard.ts";
import { operatorHostOperations } from "./hosts/operator-operations.ts";
import { type HttpApp, httpApp } from "./http/app.ts";
import { dashboardRoutes } from "./http/dashboard.ts";
import { fileRoutes } from "./http/files.ts";
import { operationRoutes } from "./http/operations.ts";
import type { Operator } from "./model/operator.ts";
import { FleetViews } from "./monitoring/fleet-views.ts";
import { metricsRoutes } from "./monitoring/metrics.ts";
import { monitoringOperations } from "./monitoring/operations.ts";
import { RequestMetrics } from "./monitoring/request-metrics.ts";
import type { Relay } from "./relay/relay.ts";
import { upgradeOperations } from "./releases/operations.ts";
import { type Routes, routesFor } from "./requests/routes.ts";
import { endReservationsOn } from "./reservations/endings.ts";
import { endReservationsOf, reservationOperations } from "./reservations/operations.ts";
import { requireMayQuarantine } from "./reservations/quarantine.ts";
import type { Runs } from "./reservations/runs.ts";
import type { ReservationViews } from "./reservations/views.ts";
import { offerWithdrawal } from "./scheduling/offer-withdrawal.ts";
import { searchOperations } from "./search/operations.ts";
import { type AuthenticatorParts, authenticateHttp, mqttGateway } from "./sessions/authenticator.ts";
import { joinSessions } from "./sessions/join-session.ts";
import type { Database } from "./storage/database.ts";
import type { DiskSpace } from "./storage/disk-space.ts";
import type { TaskServices } from "./tasks/index.ts";
import { leaseOperations } from "./tasks/lease-operations.ts";
import { operatorTaskOperations } from "./tasks/operations.ts";

export interface ApiOptions {
  database: Database;
  folder: DataFolder;
  registration: RegistrationMode;
  endpoints: Endpoints;
  log: Logger;
}

interface ApiParts extends ApiOptions {
  diskSpace: DiskSpace;
  authorities: Authorities;
  holders: CaHolders;
  cluster: Cluster;
  lastHeard: LastHeard;
  work: TaskServices;
  inheritance: LabelInheritance;
  enrollment: HostEnrollment;
  tokens: Tokens;
  audit: Audit;
  views: ReservationViews;
  runs: Runs;
  relay: Relay;
}

function routesForHosts({ authorities, holders, work, runs, endpoints }: ApiParts): Routes<HostActor> {
  return routesFor<"host", HostActor>(
    "host",
    {
      "server/info": () => ({ http_port: endpoints().httpPort }),
      ...agentOperations(work.devices),
      heartbeat: heartbeatWithCa(authorities, holders),
      ...leaseOperations(work),
      "reservations/claim": async (request, actor) => ({ assignment: await runs.claim(request, actor) }),
    },
    ["heartbeat", "rotate"],
  );
}

function routesForControllers(keys: Keys, parts: ApiParts): Routes<Operator> {
  const { registration, endpoints, cluster, work, inheritance, tokens, audit, views, runs, relay } = parts;
  const { authorities, holders } = parts;
  const { hosts, devices } = work;
  const joinString = (token?: string): string =>
    formatJoinString({ urls: cluster.urls(), fingerprint: authorities.newest.fingerprint, token });
  const withdrawOffers = offerWithdrawal(work.tasks);
  const fleetViews = new FleetViews(work, keys, parts.lastHeard);
  const deviceOperations = operatorDeviceOperations(hosts, devices, inheritance, withdrawOffers, fleetViews, (id, by) =>
    endReservationsOn(work, id, by),
  );
  return guardedRoutes(
    {
      "server/info": () => ({
        urls: cluster.urls(),
        servers: cluster.servers(),
        join: joinString(),
        ca: { fingerprint: authorities.newest.fingerprint, rotating: authorities.rotating },
        registration,
        http_port: endpoints().httpPort,
        time: new Date().toISOString(),
      }),
      ...tokenOperations(tokens, hosts, joinString),
      ...keyOperations(
        keys,
        () => ({ ...endpoints(), urls: cluster.urls(), ca: authorities.newest.certificate }),
        (keyId, by) => endReservationsOf(work, keyId, by),
        (keyId) => work.tasks.budget.usedBy(keyId),
      ),
      ...caOperations({
        authorities,
        holders,
        serverCas: () => [
          { url: endpoints().urls[0] as string, saved: authorities.saved },
          ...(cluster.membership?.savedCas() ?? []),
        ],
      }),
      ...operatorHostOperations(hosts, inheritance, withdrawOffers, fleetViews),
      ...upgradeOperations(work),
      ...deviceOperations,
      "devices/quarantine": async (request, operator) => {
        await requireMayQuarantine(work, request, operator);
        return deviceOperations["devices/quarantine"](request, operator);
      },
      ...operatorTaskOperations({ ...work, reservations: views }),
      ...reservationOperations(work, views, runs.watchers),
      ...searchOperations({ ...work, keys, tokens, reservations: views }, audit, fleetViews),
      "streams/locate": async ({ task_id }, operator) => ({
        places: [...(await relay.locate(task_id, operator)), { host: null, http_port: endpoints().httpPort }],
      }),
      ...monitoringOperations({
        ...work,
        concerns: [() => rotationConcern(authorities)],
        fleetViews,
        keys,
        audit,
        tokens,
        diskSpace: parts.diskSpace,
        serverId: parts.database.serverId,
      }),
    },
    audit,
  );
}

/** Gives every operation its handler, and serves them over MQTT and HTTP. */
export function createApi(authenticator: AuthenticatorParts, parts: ApiParts): { gateway: Gateway; http: HttpApp } {
  const { keys, freshness, handleError } = authenticator;
  const { database, diskSpace, work, enrollment, log } = parts;
  const requestMetrics = new RequestMetrics(work.tasks);
  const hostRoutes = requestMetrics.meterRoutes("host", routesForHosts(parts));
  const controllerRoutes = requestMetrics.meterRoutes("controller", routesForControllers(keys, parts));
  const openJoin = joinSessions(enrollment, freshness, handleError, log);
  const gateway = requestMetrics.meterGateway(mqttGateway(authenticator, { openJoin, hostRoutes, controllerRoutes }));
  const http = httpApp({
    authenticate: (...request) => authenticateHttp(authenticator, ...request),
    databaseReachable: () => database.reachable(),
    outageCause: () =>
      diskSpace.explainOutage() && "Its disk is full. Free some space there; the server's log says more.",
    freshness,
    handleError,
  })
    .get(SUCCESSIONS_PATH, (context) => context.json(parts.authorities.successions))
    .route("/", metricsRoutes({ database, diskSpace, work, keys, requestMetrics }))
    .route("/", operationRoutes(controllerRoutes, keys, freshness))
    .route("/", dashboardRoutes())
    .route("/", fileRoutes(work.tasks, work.files));
  return { gateway, http };
}
