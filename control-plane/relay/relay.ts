import type { Socket } from "node:net";
import { type WebSocket, WebSocketServer } from "ws";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { type StreamHello, streamHello } from "../../schemas/protocol/stream.ts";
import { STAMP_BYTES } from "../../schemas/protocol/stream-constants.ts";
import { isSyntaxError, reportUnless } from "../../system/bugs.ts";
import { addressOf } from "../../system/listen.ts";
import type { Keys } from "../access/keys.ts";
import { requireRole } from "../access/role-checks.ts";
import type { Authorities } from "../ca/authorities.ts";
import type { MembershipView } from "../hosts/actor.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { Upgrade } from "../http/websocket.ts";
import type { HostRecord } from "../model/host.ts";
import type { Operator } from "../model/operator.ts";
import { isHeld, isReservation, type Lease, termsOf, type WorkRecord } from "../model/work.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Runs } from "../reservations/runs.ts";
import type { ReservationViews } from "../reservations/views.ts";
import { newSecret } from "../storage/ids.ts";
import type { TaskServices } from "../tasks/index.ts";
import { keepAlive } from "./keepalive.ts";
import { hostnamesOf, proxyTo } from "./proxy.ts";
import { closeWithError, passOn, RelayedStream } from "./relayed-stream.ts";

const POLL_HOST_MS = 1000;
/** A host misses the `dial` event while it is setting a task up or reconnecting, so the event is repeated. */
const REPEAT_DIAL_MS = 100;
const MOST_UNAUTHENTICATED = 1024;

type HolderHello = Exclude<StreamHello, { ticket: string }>;
type HostHello = Extract<StreamHello, { ticket: string }>;

interface RelayParts {
  views: ReservationViews;
  runs: Runs;
  work: TaskServices;
  keys: Keys;
  connectedHosts: ConnectedHosts;
  freshness: FreshnessGate;
  authorities: Authorities;
  membership: MembershipView | undefined;
  handleError: ErrorHandler;
}

/** A stream's task, and the host's connection number when the stream began. */
interface StreamInfo {
  taskId: string;
  /** Connections to services are counted apart, so that they cannot lock a console out. */
  service: boolean;
  connection: number;
}

function isOnline({ state }: HostRecord): boolean {
  return state.admission !== "revoked" && state.presence === "online";
}

function hostGone({ state }: HostRecord): MusterError {
  return state.admission === "revoked"
    ? new MusterError("revoked", "The device's host has been revoked.")
    : new MusterError("unavailable", "The device's host is offline.");
}

function parseHello(data: Buffer): StreamHello | undefined {
  if (data.length > limits.connectPacketBytes) return undefined;
  try {
    return streamHello.safeParse(JSON.parse(data.toString())).data;
  } catch (error) {
    return reportUnless(error, isSyntaxError);
  }
}

/** Joins a holder's WebSocket to one that the task's host dials. The bytes bypass MongoDB and the broker. */
export class Relay {
  readonly #parts: RelayParts;
  readonly #server = new WebSocketServer({
    noServer: true,
    clientTracking: false,
    maxPayload: limits.streamFrameBytes + STAMP_BYTES,
  });
  readonly #unauthenticated = new Set<WebSocket>();
  readonly #tickets = new Map<string, (host: WebSocket) => void>();
  /** By host id. */
  readonly #streams = new Map<string, Map<RelayedStream, StreamInfo>>();

  constructor(parts: RelayParts) {
    this.#parts = parts;
    parts.work.hosts.onChange((host) => this.#observe(host));
  }

  readonly upgrade: Upgrade = (request, socket, head) =>
    this.#server.handleUpgrade(request, socket, head, (webSocket) => this.#awaitHello(webSocket, socket));

  /** The addresses of the server that the task's host is connected to, if that is another server. */
  async locate(taskId: string, operator: Operator): Promise<{ host: string; http_port: number }[]> {
    const { work, views, membership } = this.#parts;
    const task = await views.findTask(taskId, operator);
    await views.requireHolder(task, operator);
    await views.requireHeld(task);
    const { server_id } = await work.hosts.get((task.lease as Lease).host_id);
    const server = membership?.live(server_id);
    return server ? hostnamesOf(server).map((host) => ({ host, http_port: server.http_port })) : [];
  }

  /** A host that has reconnected has most likely lost these sockets too, with no close frame. */
  #observe(host: HostRecord): void {
    for (const [stream, { connection }] of this.#streams.get(host._id) ?? []) {
      if (!isOnline(host) || host.connection > connection) stream.abort(hostGone(host));
    }
  }

  /** This server is not told of another's hosts, and that server may freeze with the stream open. */
  #pollHost(stream: RelayedStream, hostId: string): void {
    const { work, handleError } = this.#parts;
    const poll = (): unknown => work.hosts.get(hostId).then((host) => this.#observe(host), handleError);
    const timer = setInterval(poll, POLL_HOST_MS).unref();
    stream.onEnd(() => clearInterval(timer));
  }

  #awaitHello(webSocket: WebSocket, socket: Socket): void {
    // The oldest is closed, so that idle sockets cannot lock new clients out.
    if (this.#unauthenticated.size >= MOST_UNAUTHENTICATED) this.#unauthenticated.values().next().value?.terminate();
    this.#unauthenticated.add(webSocket);
    const deadline = setTimeout(() => webSocket.terminate(), limits.connectMs).unref();
    keepAlive(webSocket, socket);
    const stopTimer = (): void => {
      clearTimeout(deadline);
      this.#unauthenticated.delete(webSocket);
    };
    webSocket.on("error", () => webSocket.terminate());
    webSocket.once("close", stopTimer);
    webSocket.once("message", (data: Buffer) => {
      const hello = parseHello(data);
      if (!hello)
        return closeWithError(webSocket, new MusterError("invalid_request", "The first message is not a valid hello."));
      if ("key_id" in hello) return void this.#serveHolder(webSocket, hello, addressOf(socket), stopTimer);
      void this.#serveHost(webSocket, hello, stopTimer);
    });
  }

  /** Behind a load balancer, a host may reach another server than the one that asked it to dial. */
  async #serveHost(host: WebSocket, hello: HostHello, onAccepted: () => void): Promise<void> {
    const { authorities, membership, handleError } = this.#parts;
    const join = this.#tickets.get(hello.ticket);
    if (join) {
      onAccepted();
      return join(host);
    }
    const issuer = hello.hopped ? undefined : membership?.live(hello.ticket.split(".")[0]);
    if (!issuer) return closeWithError(host, new MusterError("not_found", "Nobody is waiting with this ticket."));
    await passOn(host, proxyTo(issuer, authorities, hello)).then(onAccepted, (error: unknown) =>
      closeWithError(host, handleError(error)),
    );
  }

  async #serveHolder(holder: WebSocket, hello: HolderHello, address: string, onAccepted: () => void): Promise<void> {
    const { work, keys, freshness, authorities, membership, handleError } = this.#parts;
    const stream = new RelayedStream(holder, freshness);
    try {
      await freshness.requireFresh();
      // A server closes its streams when it is stopping, or lags too far to learn of revocations.
      freshness
        .interruptible(new Promise<void>((resolve) => stream.onEnd(resolve)))
        .catch((why: MusterError) => stream.abort(why));
      const revoked = (): void =>
        stream.abort(new MusterError("revoked", "This key was revoked or has expired, or its login ended."));
      const { operator, release } = await keys.authenticate(hello.key_id, hello.secret, address, revoked);
      stream.onEnd(release);
      // Another server may have told the holder of the grant before this server's change stream delivered it.
      if (work.tasks.store.shared) await work.tasks.store.refresh(hello.task_id);
      const task = await this.#target(hello, operator);
      const host = await work.hosts.get((task.lease as Lease).host_id);
      onAccepted();
      this.#abortWhenHoldEnds(stream, task, host, hello.open.type === "service");
      if (!stream.isOpen) return;
      const elsewhere = hello.hopped ? undefined : membership?.live(host.server_id);
      if (!elsewhere) return this.#requestDial(stream, task.lease as Lease, hello);
      this.#pollHost(stream, host._id);
      stream.join(await proxyTo(elsewhere, authorities, hello));
    } catch (error) {
      if (!(error instanceof ConnectionRefused)) stream.abort(handleError(error));
      else stream.abort(new MusterError(error.reason === "revoked" ? "revoked" : "invalid_token", error.message));
    }
  }

  /** A reservation's forwarded port is that of the run inside it. */
  async #target({ task_id, open }: HolderHello, operator: Operator): Promise<WorkRecord> {
    const { views, runs } = this.#parts;
    requireRole(operator, "runner", `A ${open.type}`);
    const task = await (open.type === "forward" ? views.findTask(task_id, operator) : views.find(task_id, operator));
    await views.requireHolder(task, operator);
    await views.requireHeld(task);
    if (open.type !== "forward" || !isReservation(task)) return task;
    const run = runs.current(task_id);
    if (run && isHeld(run)) return run;
    throw new MusterError("conflict", `Nothing runs in ${task_id}. Start an action that declares a port to forward.`);
  }

  /** Aborts the stream when its task or reservation stops holding the device, or its host disconnects. */
  #abortWhenHoldEnds(stream: RelayedStream, task: WorkRecord, host: HostRecord, service: boolean): void {
    const { work, views, runs, handleError } = this.#parts;
    const { lease_id } = task.lease as Lease;
    for (const id of [termsOf(task).reservation ?? [], task._id].flat()) {
      const check = (): void => {
        const now = work.tasks.cached(id);
        if (isHeld(now) && (id !== task._id || now?.lease?.lease_id === lease_id)) return;
        const described = work.tasks.get(id).then((ended) => views.summary(ended));
        stream.abort(described.then((summary) => new MusterError("lease_lost", summary), handleError));
      };
      stream.onEnd(runs.watchers.add(id, check));
      check();
    }
    const streams = this.#streams.get(host._id) ?? new Map<RelayedStream, StreamInfo>();
    const most = service ? limits.serviceStreamsPerTask : limits.streamsPerTask;
    if ([...streams.values()].filter((each) => each.taskId === task._id && each.service === service).length >= most)
      throw new MusterError("conflict", `${task._id} has ${most} connections open. Close some.`);
    this.#streams.set(host._id, streams.set(stream, { taskId: task._id, service, connection: host.connection }));
    stream.onEnd(() => {
      if (streams.delete(stream) && streams.size === 0) this.#streams.delete(host._id);
    });
    if (!isOnline(host)) stream.abort(hostGone(host));
  }

  /** Asks the host to open a WebSocket to this server, with a one-time ticket that starts with the server's id. */
  #requestDial(stream: RelayedStream, { host_id, lease_id }: Lease, { open }: HolderHello): void {
    const { work, connectedHosts, handleError } = this.#parts;
    const serverId = connectedHosts.actorOf(host_id)?.host.server_id;
    const ticket = `${serverId}.${newSecret("musterdial")}`;
    const sendDial = (): void => {
      const actor = connectedHosts.actorOf(host_id);
      if (actor) actor.send({ type: "dial", lease_id, ticket, open });
      else stream.abort(work.hosts.get(host_id).then(hostGone).catch(handleError));
    };
    const repeats = setInterval(sendDial, REPEAT_DIAL_MS).unref();
    const silence = new MusterError("unavailable", "The host did not connect. Its agent's log says why.");
    const deadline = setTimeout(() => stream.abort(silence), limits.connectMs).unref();
    const stopAsking = (): void => {
      clearInterval(repeats);
      clearTimeout(deadline);
      this.#tickets.delete(ticket);
    };
    stream.onEnd(stopAsking);
    this.#tickets.set(ticket, (host) => {
      stopAsking();
      stream.join(host);
    });
    sendDial();
  }
}
