import type { Duplex } from "node:stream";
import { generate } from "mqtt-packet";
import { limits } from "../schemas/limits.ts";
import type { MqttConnection, MqttSession } from "../schemas/protocol/gateway.ts";
import { FLEET_ROOT, filterMatches, type Principal, RECEIVING, scopePrefix } from "../schemas/protocol/topics.ts";
import { PacketGuard } from "./packet-guard.ts";

const CLOSE_GRACE_MS = 1000;
/** A chunk of this size is taken for part of a long request. */
const LONG_CHUNK_BYTES = 1024;
const PROGRESS_MS = 500;
export const SERVER_STOPPED = "the server stopped";

function uncork(socket: Duplex): void {
  socket.uncork();
}

/** One client's connection: its principal, its subscriptions and its socket. */
export class BrokerConnection implements MqttConnection {
  readonly address: string;
  scope = "";
  closed = false;
  readonly #socket: Duplex;
  readonly #onVerified: () => void;
  readonly #guard = new PacketGuard();
  readonly filters: string[] = [];
  #readsFleet = false;
  #finished = false;
  #progressAt = 0;
  #unsentBytes: number = limits.joinMailboxBytes;
  #session: MqttSession | undefined;

  /** Aedes must already be reading the socket, so that listening for data here does not start it flowing. */
  constructor(socket: Duplex, address: string, onVerified: () => void) {
    this.#socket = socket;
    this.address = address;
    this.#onVerified = onVerified;
    socket.on("data", (chunk: Buffer) => {
      if (!this.#guard.allows(chunk)) this.close("it sent a packet over the size limit");
      else this.#dropIfBehind();
    });
    socket.on("close", () => this.close("the connection closed"));
  }

  /** Ties the connection to its verified principal, for as long as it lasts. */
  bind(principal: Principal, session: MqttSession): void {
    if (this.closed) {
      session.close?.("the connection closed");
      return;
    }
    this.scope = scopePrefix(principal.kind, principal.clientId);
    this.#readsFleet = principal.kind === "controller";
    this.#session = session;
    if (principal.kind === "join") return;
    this.#guard.publishBytes = limits.packetBytes;
    this.#unsentBytes = limits.unsentBytes;
    this.#onVerified();
  }

  /** Hands a request to the session. False, with nothing handed over, if the topic is outside the scope. */
  request(topic: string, payload: Buffer): boolean {
    if (!this.#session || !topic.startsWith(this.scope)) return false;
    this.#session.receive(topic.slice(this.scope.length), payload);
    return true;
  }

  /** False if the filter could match anything that this connection may not read. */
  subscribe(filter: string): boolean {
    if (!this.#session || filter.length > limits.filterLength) return false;
    if (!filter.startsWith(this.scope) && !(this.#readsFleet && filter.startsWith(FLEET_ROOT))) return false;
    if (this.filters.includes(filter)) return true;
    if (this.filters.length >= limits.filtersPerConnection) return false;
    this.filters.push(filter);
    return true;
  }

  subscribed(filters: string[]): void {
    this.#session?.subscribed?.(filters);
  }

  unsubscribe(filter: string): void {
    const index = this.filters.indexOf(filter);
    if (index >= 0) this.filters.splice(index, 1);
  }

  /** On a slow link a client's ping waits behind its own data. This shows it that the connection still works. */
  reportProgress(bytes: number): void {
    if (bytes < LONG_CHUNK_BYTES || performance.now() - this.#progressAt < PROGRESS_MS) return;
    this.#progressAt = performance.now();
    // A wildcard does not subscribe to it, since a client that has one may take every message for a reply.
    if (this.filters.includes(this.scope + RECEIVING)) this.send(this.scope + RECEIVING, "{}");
  }

  get behind(): boolean {
    return !this.closed && this.#socket.writableLength > limits.unsentBytes / 4;
  }

  wants(topic: string): boolean {
    return this.filters.includes(topic) || this.filters.some((filter) => filterMatches(filter, topic));
  }

  /** Always at QoS 0 and past Aedes's queues: one path keeps messages in order, and no other client waits on it. */
  send(topic: string, payload: string): void {
    if (this.closed || this.#finished || !this.wants(topic) || this.#dropIfBehind()) return;
    // Everything sent in one turn of the event loop leaves in one TLS write.
    if (!this.#socket.writableCorked) {
      this.#socket.cork();
      process.nextTick(uncork, this.#socket);
    }
    this.#socket.write(generate({ cmd: "publish", topic, payload, qos: 0, dup: false, retain: false }));
  }

  drained(): Promise<void> {
    const socket = this.#socket;
    if (this.closed || !socket.writableNeedDrain) return Promise.resolve();
    return new Promise((resolve) => {
      const done = (): void => {
        socket.off("drain", done).off("close", done);
        resolve();
      };
      socket.on("drain", done).on("close", done);
    });
  }

  /** Replies to the accepted requests, and closes once the client has had time to read the replies. */
  async finish(): Promise<void> {
    await this.#session?.finish();
    if (this.#session) {
      this.#finished = true;
      await new Promise((resolve) => {
        setTimeout(resolve, CLOSE_GRACE_MS).unref();
        this.#socket.once("close", resolve).end();
      });
    }
    this.close(SERVER_STOPPED);
  }

  close(reason: string): void {
    if (this.closed) return;
    this.closed = true;
    this.#socket.destroy();
    const session = this.#session;
    this.#session = undefined;
    session?.close?.(this.#finished ? SERVER_STOPPED : reason);
  }

  #dropIfBehind(): boolean {
    if (this.#socket.writableLength > this.#unsentBytes) this.close("it stopped reading");
    return this.closed;
  }
}
