import type { Socket } from "node:net";
import { type WebSocket, WebSocketServer } from "ws";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { type StreamHello, streamHello } from "../../schemas/protocol/stream.ts";
import { STAMP_BYTES, STREAM_PING_MS } from "../../schemas/protocol/stream-constants.ts";
import { isSyntaxError, reportUnless } from "../../system/bugs.ts";
import { addressOf } from "../../system/listen.ts";
import { requireRole } from "../access/guard.ts";
import type { Keys } from "../access/keys.ts";
import type { MembershipView } from "../hosts/actor.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { Upgrade } from "../http/websocket.ts";
import type { HostRecord } from "../model/host.ts";
import type { Operator } from "../model/operator.ts";
import type { Lease, WorkRecord } from "../model/work.ts";
import { isHeld, isReservation, termsOf } from "../model/work.ts";
import type { Explain } from "../requests/failures.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Runs } from "../reservations/runs.ts";
import type { ReservationViews } from "../reservations/views.ts";
import { newSecret } from "../storage/ids.ts";
import type { TaskServices } from "../tasks/index.ts";
import { hopTo, hostnamesOf } from "./hop.ts";
import { dismiss, RelayedStream } from "./relayed-stream.ts";

/** A host misses the order while it is still setting a task up, or reconnecting, so it is repeated. */
const REPEAT_ORDER_MS = 100;
const UNKNOWN_PEERS = 1024;

type HolderHello = Exclude<StreamHello, { ticket: string }>;

interface RelayParts {
  views: ReservationViews;
  runs: Runs;
  work: TaskServices;
  keys: Keys;
  connectedHosts: ConnectedHosts;
  gate: FreshnessGate;
  /** The fleet's CA, as PEM. */
  ca: string;
  roll: MembershipView | undefined;
  explain: Explain;
}

/** What a circuit is for, and the number of the host's connection at its start. */
interface Use {
  taskId: string;
  connection: number;
}

function isThere({ state }: HostRecord): boolean {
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

/** Joins a holder's WebSocket to one that the task's host dials. The bytes meet neither MongoDB nor the broker. */
export class Relay {
  readonly #parts: RelayParts;
  readonly #server = new WebSocketServer({
    noServer: true,
    clientTracking: false,
    maxPayload: limits.streamFrameBytes + STAMP_BYTES,
  });
  readonly #unknown = new Set<WebSocket>();
  readonly #tickets = new Map<string, (host: WebSocket) => void>();
  /** By host id. */
  readonly #circuits = new Map<string, Map<RelayedStream, Use>>();

  constructor(parts: RelayParts) {
    this.#parts = parts;
    parts.work.hosts.onChange((host) => {
      // A host that has had to connect again has most likely lost these connections too, without a word.
      for (const [circuit, { connection }] of this.#circuits.get(host._id) ?? []) {
        if (!isThere(host) || host.connection > connection) circuit.cut(hostGone(host));
      }
    });
  }

  readonly upgrade: Upgrade = (request, socket, head) =>
    this.#server.handleUpgrade(request, socket, head, (peer) => this.#greet(peer, socket));

  /** The addresses of the server that the task's host is connected to, if that is another server. */
  async locate(taskId: string, operator: Operator): Promise<{ host: string; http_port: number }[]> {
    const { work, views, roll } = this.#parts;
    const task = await views.findTask(taskId, operator);
    await views.requireHolder(task, operator);
    await views.requireHeld(task);
    const { server_id } = await work.hosts.get((task.lease as Lease).host_id);
    const server = roll?.live(server_id);
    return server ? hostnamesOf(server).map((host) => ({ host, http_port: server.http_port })) : [];
  }

  #greet(peer: WebSocket, socket: Socket): void {
    // The oldest goes, so that idle sockets cannot keep a newcomer out.
    if (this.#unknown.size >= UNKNOWN_PEERS) this.#unknown.values().next().value?.terminate();
    this.#unknown.add(peer);
    const deadline = setTimeout(() => peer.terminate(), limits.connectMs).unref();
    const pings = setInterval(() => peer.bufferedAmount === 0 && peer.ping(), STREAM_PING_MS).unref();
    const known = (): void => {
      clearTimeout(deadline);
      this.#unknown.delete(peer);
    };
    peer.on("error", () => peer.terminate());
    peer.once("close", () => {
      known();
      clearInterval(pings);
    });
    peer.once("message", (data: Buffer) => {
      const hello = parseHello(data);
      if (!hello) return dismiss(peer, new MusterError("invalid_request", "The first message is not a valid hello."));
      if ("key_id" in hello)
        return void this.#admit(new RelayedStream(peer, this.#parts.gate), hello, addressOf(socket), known);
      const join = this.#tickets.get(hello.ticket);
      if (!join) return dismiss(peer, new MusterError("not_found", "Nobody is waiting with this ticket."));
      known();
      join(peer);
    });
  }

  async #admit(circuit: RelayedStream, hello: HolderHello, address: string, known: () => void): Promise<void> {
    const { work, keys, gate, ca, roll, explain } = this.#parts;
    try {
      await gate.letIn();
      // A server that can no longer hear of revocations, or is stopping, lets its circuits go.
      gate
        .interruptible(new Promise<void>((ended) => circuit.atEnd(ended)))
        .catch((why: MusterError) => circuit.cut(why));
      const revoked = (): void => circuit.cut(new MusterError("revoked", "This key was revoked, or its login ended."));
      const { operator, ended } = await keys.admit(hello.key_id, hello.secret, address, revoked);
      circuit.atEnd(ended);
      // The holder may have heard from another server that its turn has come, before this one has.
      if (work.tasks.store.shared) await work.tasks.store.refresh(hello.task_id);
      const task = await this.#target(hello, operator);
      const host = await work.hosts.get((task.lease as Lease).host_id);
      known();
      this.#guard(circuit, task, host);
      if (!circuit.open) return;
      const elsewhere = hello.hopped ? undefined : roll?.live(host.server_id);
      if (elsewhere) circuit.join(await hopTo(elsewhere, ca, hello));
      else this.#summon(circuit, task.lease as Lease, hello);
    } catch (error) {
      if (!(error instanceof ConnectionRefused)) circuit.cut(explain(error));
      else circuit.cut(new MusterError(error.reason === "revoked" ? "revoked" : "invalid_token", error.message));
    }
  }

  /** A reservation's forwarded port is that of the run inside it. */
  async #target({ task_id, open }: HolderHello, operator: Operator): Promise<WorkRecord> {
    const { views, runs } = this.#parts;
    requireRole(operator, "runner", `A ${open.type}`);
    const task = await (open.type === "console" ? views.find(task_id, operator) : views.findTask(task_id, operator));
    await views.requireHolder(task, operator);
    await views.requireHeld(task);
    if (open.type === "console" || !isReservation(task)) return task;
    const run = runs.current(task_id);
    if (run && isHeld(run)) return run;
    throw new MusterError("conflict", `Nothing runs in ${task_id}. Start an action that declares a port to forward.`);
  }

  /** Sees to it that the circuit is cut when its task ends, or its host's connection does. */
  #guard(circuit: RelayedStream, task: WorkRecord, host: HostRecord): void {
    const { work, views, runs, explain } = this.#parts;
    const { lease_id } = task.lease as Lease;
    for (const id of [termsOf(task).reservation ?? [], task._id].flat()) {
      const check = (): void => {
        const now = work.tasks.cached(id);
        if (isHeld(now) && (id !== task._id || now?.lease?.lease_id === lease_id)) return;
        const words = work.tasks.get(id).then((ended) => views.summary(ended));
        circuit.cut(words.then((summary) => new MusterError("lease_lost", summary), explain));
      };
      circuit.atEnd(runs.watchers.add(id, check));
      check();
    }
    const circuits = this.#circuits.get(host._id) ?? new Map<RelayedStream, Use>();
    if ([...circuits.values()].filter(({ taskId }) => taskId === task._id).length >= limits.streamsPerTask) {
      throw new MusterError("conflict", `${task._id} has ${limits.streamsPerTask} connections open. Close some.`);
    }
    this.#circuits.set(host._id, circuits.set(circuit, { taskId: task._id, connection: host.connection }));
    circuit.atEnd(() => {
      if (circuits.delete(circuit) && circuits.size === 0) this.#circuits.delete(host._id);
    });
    if (!isThere(host)) circuit.cut(hostGone(host));
  }

  /** Has the host dial in. */
  #summon(circuit: RelayedStream, { host_id, lease_id }: Lease, { open }: HolderHello): void {
    const { work, connectedHosts, explain } = this.#parts;
    const ticket = newSecret("musterdial");
    const order = (): void => {
      const actor = connectedHosts.actorOf(host_id);
      if (actor) actor.send({ type: "dial", lease_id, ticket, open });
      else circuit.cut(work.hosts.get(host_id).then(hostGone).catch(explain));
    };
    const repeats = setInterval(order, REPEAT_ORDER_MS).unref();
    const silence = new MusterError("unavailable", "The host did not connect. It must reach the server's HTTP port.");
    const deadline = setTimeout(() => circuit.cut(silence), limits.connectMs).unref();
    const stopAsking = (): void => {
      clearInterval(repeats);
      clearTimeout(deadline);
      this.#tickets.delete(ticket);
    };
    circuit.atEnd(stopAsking);
    this.#tickets.set(ticket, (host) => {
      stopAsking();
      circuit.join(host);
    });
    order();
  }
}
