import type { Logger } from "pino";
import { ConnectionRefused } from "../schemas/errors.ts";
import type { Gateway, Peer, Session } from "../schemas/gateway.ts";
import type { Credential } from "../schemas/http.ts";
import { formatJoinString } from "../schemas/join-string.ts";
import { limits } from "../schemas/limits.ts";
import { isFinal } from "../schemas/task.ts";
import type { Principal } from "../schemas/topics.ts";
import { type KeyCredential, Keys, type Operator } from "./access/keys.ts";
import { tokenOperations } from "./access/token-operations.ts";
import { type ConfiguredTokens, Tokens } from "./access/tokens.ts";
import { LabelInheritance } from "./devices/inheritance.ts";
import { operatorDeviceOperations } from "./devices/operations.ts";
import { type DeviceRecord, deviceIndexes, deviceView } from "./devices/record.ts";
import { fileRoutes } from "./files/routes.ts";
import { Fleet } from "./fleet.ts";
import type { HostActor } from "./hosts/actor.ts";
import { ConnectedHosts } from "./hosts/connected-hosts.ts";
import { Enrollment, type RegistrationMode } from "./hosts/enrollment.ts";
import { hostOperations } from "./hosts/host-operations.ts";
import { joinSessions } from "./hosts/join-session.ts";
import { operatorHostOperations } from "./hosts/operations.ts";
import { type HostRecord, hostIndexes, hostView } from "./hosts/record.ts";
import { type HttpApp, type HttpCaller, httpApp } from "./http/app.ts";
import { explainFailures } from "./requests/failures.ts";
import { Mailbox } from "./requests/mailbox.ts";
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
  serverId: string;
  admin: KeyCredential;
  registration: RegistrationMode;
  heartbeatMs: number;
  retention: Retention;
  /** How hosts reach and recognise the server. It is asked for only once the server listens. */
  whereabouts(): { urls: string[]; fingerprint: string; httpPort: number };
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
  const { database, serverId, registration, heartbeatMs, retention, whereabouts, log } = options;
  const explain = explainFailures(log);
  const [hostCollection, deviceCollection, keys] = await Promise.all([
    database.collection<HostRecord>("hosts", hostIndexes),
    database.collection<DeviceRecord>("devices", deviceIndexes),
    Keys.open(database),
  ]);
  const hosts = new EntityStore(database, hostCollection, "host");
  const devices = new EntityStore(database, deviceCollection, "device");
  const tokens = await Tokens.open(database, hostCollection);
  const inheritance = new LabelInheritance(hosts, devices);

  const connectedHosts = new ConnectedHosts({ hosts, devices, serverId, heartbeatMs, explain, log });
  const work = await startTasks({ database, hosts, devices, retention, explain });
  work.tasks.onChange(({ _id: task_id, stopping, lease }, before) => {
    if (!stopping || before?.stopping || !lease) return;
    connectedHosts.actorOf(lease.host_id)?.send({ type: "cancel", task_id, lease_id: lease.lease_id });
  });

  const fleet = new Fleet(explain);
  fleet.publish("hosts", hosts, hostView);
  fleet.publish("devices", devices, deviceView);
  fleet.publish("tasks", work.tasks.store, taskView, { is: ({ state }) => isFinal(state), unless: UNFINISHED });

  const openJoin = joinSessions(new Enrollment(hosts, tokens, inheritance, registration), explain, log);
  const hostMailbox = {
    explain,
    maxBytes: limits.mailboxBytes,
    routes: routesFor<"host", HostActor>(
      "host",
      {
        "server/info": () => ({ http_port: whereabouts().httpPort }),
        ...hostOperations(devices),
        ...leaseOperations(work),
      },
      ["heartbeat", "rotate"],
    ),
  };

  const joinString = (token?: string): string => formatJoinString({ ...whereabouts(), token });
  const controllerMailbox = {
    explain,
    maxBytes: limits.mailboxBytes,
    routes: routesFor<"controller", Operator>("controller", {
      "server/info": () => ({
        urls: whereabouts().urls,
        join: joinString(),
        registration,
        http_port: whereabouts().httpPort,
      }),
      ...tokenOperations(tokens, hosts, joinString),
      ...operatorHostOperations(hosts, inheritance),
      ...operatorDeviceOperations(hosts, devices, inheritance),
      ...operatorTaskOperations(work),
    }),
  };

  async function open(principal: Principal, peer: Peer): Promise<Session> {
    if (principal.kind === "join") return openJoin(peer);
    if (principal.kind === "host") return connectedHosts.open(principal.hostId, principal.secret, peer, hostMailbox);
    const mailbox = new Mailbox(controllerMailbox, peer, await keys.verify(principal.keyId, principal.secret));
    return {
      receive: (operation, payload) => mailbox.receive(operation, payload),
      subscribed: (filters) => fleet.subscribe(peer, filters),
      close: () => fleet.leave(peer),
    };
  }

  async function authenticate({ id, secret }: Credential): Promise<HttpCaller> {
    if (id.startsWith("h_")) return { kind: "host", hostId: (await connectedHosts.verify(id, secret))._id };
    return { kind: "controller", operator: await keys.verify(id, secret) };
  }
  const http = httpApp({ authenticate, databaseReachable: () => database.reachable(), explain });
  http.route("/", fileRoutes(work.tasks, work.files));

  await Promise.all([keys.ensureAdmin(options.admin), connectedHosts.markAllOffline("the server restarted")]);
  await inheritance.finishInterrupted();

  return {
    gateway: {
      open: (principal, peer) =>
        open(principal, peer).catch((error: unknown) => {
          throw error instanceof ConnectionRefused ? error : explain(error);
        }),
    },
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
