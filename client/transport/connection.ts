import { randomBytes } from "node:crypto";
import type { Duplex } from "node:stream";
import type { TLSSocket } from "node:tls";
import { ConnectionRefused, MusterError, NotServing } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { OperationName, RequestOf, ResultOf } from "../../schemas/operations/index.ts";
import { fromWire, type Reply, type RequestId } from "../../schemas/protocol/envelope.ts";
import {
  type ConnectionIds,
  formatUsername,
  RECEIVING,
  type Scope,
  scopePrefix,
} from "../../schemas/protocol/topics.ts";
import { never, withTimeLimit } from "../../system/async.ts";
import { HopFailed } from "./hops.ts";
import { Liveness } from "./liveness.ts";
import { type LinkEvents, MqttLink } from "./mqtt-link.ts";
import { connectVerified, type Route } from "./pinning.ts";

const CONNECT_TIMEOUT_MS = 30_000;
const REQUEST_TIMEOUT_MS = 30_000;
/** A request that has waited this share of its time limit, within these bounds, has the connection checked. */
const PATIENCE = { share: 1 / 6, leastMs: 1000, mostMs: 5000 };
/** How long the server's word that a request is still arriving holds. */
const SENDING_MS = 5000;
/** Room for the topic and the packet's header. */
const PACKET_OVERHEAD_BYTES = 512;

export interface ConnectionOptions<S extends Scope> extends Route {
  /** A connection to `url` that is already verified. If it has been closed, another is made. */
  socket?: TLSSocket;
  scope: S;
  /** The host's or key's id, and its secret. A joining host has none. */
  credential?: { id: string; secret: string };
  ids?: ConnectionIds;
  /** Gets every message but replies: a host's events, and whatever `subscribe` asked for. */
  onMessage?: (topic: string, message: unknown) => void;
  /** MQTT's keepalive. Zero suits a caller whose own regular requests show that the connection is alive. */
  keepaliveSeconds?: number;
  connectTimeoutMs?: number;
  /** Abandons the attempt to connect. */
  signal?: AbortSignal;
}

interface PendingRequest {
  resolve(result: unknown): void;
  reject(error: Error): void;
  timer: NodeJS.Timeout;
}

function clientIdFor({ scope, credential }: ConnectionOptions<Scope>): string {
  if (scope === "host" && credential) return credential.id;
  return `${credential?.id ?? "join"}-${randomBytes(12).toString("hex")}`;
}

interface Transport {
  /** What carries MQTT: the TLS connection itself, or a WebSocket on it. */
  stream: Duplex;
  tls: TLSSocket;
}

async function openTransport(route: Route & { socket?: TLSSocket }, signal: AbortSignal): Promise<Transport> {
  const { url, socket: ready } = route;
  const webSockets = url.startsWith("mqtts:") ? undefined : await import("./websocket.ts");
  const tls = ready && !ready.destroyed ? ready : await connectVerified(route, "mqtt", signal);
  return { tls, stream: webSockets ? await webSockets.openMqttWebSocket(url, tls, signal) : tls };
}

/** Requests and replies over one verified TLS connection. It never reconnects: its owner opens another. */
export class Connection<S extends Scope> {
  /** Resolves with the reason once the connection has ended. It never rejects. */
  readonly closed: Promise<Error>;
  readonly url: string;
  /** What further connections to this fleet must trust. Its owner replaces it when the CA is rotated. */
  ca: string | undefined;
  /** Set when a request is refused with NotServing or times out, and cleared by the next success. */
  failure: "refused" | "silent" | undefined;
  onFailure: (() => void) | undefined;
  readonly #abandoned = new AbortController();
  readonly #link: MqttLink;
  readonly #socket: Duplex;
  readonly #liveness: Liveness;
  readonly #prefix: string;
  readonly #maxPayloadBytes: number;
  readonly #pending = new Map<RequestId | null, PendingRequest>();
  #requests = 0;
  #progressAt = -Infinity;
  #endReason: Error | undefined;

  /** Rejects with ConnectionRefused, WrongServer, or a MusterError whose code is `unavailable`. */
  static open<S extends Scope>(options: ConnectionOptions<S>): Promise<Connection<S>> {
    const { url, scope, connectTimeoutMs = CONNECT_TIMEOUT_MS, signal: cancel = never() } = options;
    const timedOut = (): Error => new HopFailed("server", url, "no answer in time", "Check its log.");
    return withTimeLimit(connectTimeoutMs, timedOut, cancel, async (signal) => {
      const connection = new Connection(await openTransport(options, signal), options);
      signal.onabort = () => connection.#end(timedOut());
      await connection.#unlessClosed(connection.#link.accepted);
      const channels = scope === "host" ? ["reply", RECEIVING, "event"] : ["reply", RECEIVING];
      await connection.subscribe(channels.map((channel) => connection.#prefix + channel));
      return connection;
    });
  }

  private constructor({ stream: socket, tls }: Transport, options: ConnectionOptions<S>) {
    const clientId = clientIdFor(options);
    this.url = options.url;
    this.#socket = socket;
    this.#prefix = scopePrefix(options.scope, clientId);
    this.#maxPayloadBytes =
      (options.scope === "join" ? limits.joinPacketBytes : limits.packetBytes) - PACKET_OVERHEAD_BYTES;
    const { url, credential, keepaliveSeconds: keepalive = 30 } = options;
    const login = credential && {
      username: formatUsername(credential.id, options.ids),
      password: Buffer.from(credential.secret),
    };
    const [replyTopic, progressTopic] = [`${this.#prefix}reply`, this.#prefix + RECEIVING];
    const events: LinkEvents = {
      message: (topic, payload) => {
        const message: unknown = JSON.parse(payload.toString());
        if (topic === replyTopic) this.#settle(message as Reply);
        else if (topic === progressTopic) this.#progressAt = performance.now();
        else options.onMessage?.(topic, message);
      },
      failed: (error) =>
        this.#end(error instanceof ConnectionRefused ? error : `The connection to ${url} failed (${error.message}).`),
    };
    this.#link = new MqttLink(socket, { clientId, keepalive, ...login }, events);
    this.ca = options.ca;
    this.#liveness = new Liveness({
      socket: tls,
      ping: () => this.#link.ping(),
      probe: async (signal) => void (await openTransport({ url, ca: this.ca }, signal)).tls.destroy(),
      onDead: () => this.abandon(`The connection to ${url} has stopped answering, though a new one gets through.`),
    });
    this.closed = new Promise((resolve) =>
      socket.once("close", () => resolve(this.#end(`The server at ${options.url} closed the connection.`))),
    );
  }

  get open(): boolean {
    return this.#endReason === undefined;
  }

  /** Whether a long request is still arriving at the server, so that later ones are late through no fault of it. */
  get sending(): boolean {
    return performance.now() - this.#progressAt < SENDING_MS;
  }

  /** Aborts once a new connection is known to work where this does not. Transfers should then start again too. */
  get abandoned(): AbortSignal {
    return this.#abandoned.signal;
  }

  abandon(reason: string): void {
    this.#abandoned.abort(this.#end(reason));
  }

  /** Rejects with the server's MusterError, or with `unavailable` if the connection is lost or the time is up. */
  request<N extends OperationName<S>>(
    operation: N,
    fields: RequestOf<S, N>,
    timeoutMs = REQUEST_TIMEOUT_MS,
  ): Promise<ResultOf<S, N>> {
    return new Promise((resolve, reject) => {
      if (this.#endReason) throw this.#endReason;
      const requestId = (++this.#requests).toString(36);
      const payload = Buffer.from(JSON.stringify({ ...fields, request_id: requestId }));
      if (payload.length > this.#maxPayloadBytes) {
        throw new MusterError("invalid_request", `A request can be at most ${this.#maxPayloadBytes} bytes. Send less.`);
      }
      const patienceMs = Math.min(Math.max(timeoutMs * PATIENCE.share, PATIENCE.leastMs), PATIENCE.mostMs);
      const deadline = performance.now() + timeoutMs;
      const onOverdue = (): void => {
        this.#liveness.check(patienceMs / 2);
        const leftMs = deadline - performance.now();
        if (leftMs > 0) {
          pending.timer = setTimeout(onOverdue, Math.min(patienceMs, leftMs));
          return;
        }
        this.#pending.delete(requestId);
        if (!this.sending) this.#recordFailure("silent");
        reject(new MusterError("unavailable", `The server did not answer ${operation} within ${timeoutMs} ms.`));
      };
      const dueMs = Math.min(((fields as { wait_ms?: number }).wait_ms ?? 0) + patienceMs, timeoutMs);
      const pending = { resolve: resolve as PendingRequest["resolve"], reject, timer: setTimeout(onOverdue, dueMs) };
      this.#pending.set(requestId, pending);
      this.#link.publish(this.#prefix + operation, payload);
    });
  }

  async subscribe(filters: string[]): Promise<void> {
    await this.#unlessClosed(this.#link.subscribe(filters));
  }

  /** Ends the connection at once. Requests still waiting fail with `unavailable`. */
  async close(): Promise<void> {
    this.#end("The connection was closed.");
    await this.closed;
  }

  #unlessClosed(work: Promise<unknown>): Promise<unknown> {
    const ended = this.closed.then((reason) => Promise.reject(reason));
    return Promise.race([work.catch((error: Error) => Promise.reject(this.#end(error.message))), ended]);
  }

  #settle(reply: Reply): void {
    const pending = this.#pending.get(reply.request_id);
    if (!pending && reply.request_id !== null) return;
    this.#pending.delete(reply.request_id);
    clearTimeout(pending?.timer);
    if (reply.ok) {
      this.failure = undefined;
      pending?.resolve(reply.result);
      return;
    }
    const error = fromWire(reply.error);
    if (pending) {
      if (error instanceof NotServing) this.#recordFailure("refused");
      pending.reject(error);
    } else if (error instanceof NotServing || error.code === "internal") this.#end(error);
  }

  #recordFailure(failure: "refused" | "silent"): void {
    this.failure = failure;
    this.onFailure?.();
  }

  /** Ends the connection. Only the first reason is kept. */
  #end(reason: Error | string): Error {
    if (this.#endReason) return this.#endReason;
    this.#endReason = typeof reason === "string" ? new MusterError("unavailable", reason) : reason;
    this.#socket.destroy();
    for (const { reject, timer } of this.#pending.values()) {
      clearTimeout(timer);
      reject(this.#endReason);
    }
    this.#pending.clear();
    return this.#endReason;
  }
}
