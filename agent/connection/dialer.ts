import { randomBytes } from "node:crypto";
import { EventEmitter } from "node:events";
import { Connection } from "../../client/transport/connection.ts";
import { type Endpoint, logInToAny } from "../../client/transport/failover.ts";
import { FailoverMonitor } from "../../client/transport/failover-monitor.ts";
import { firstAnswer } from "../../client/transport/first-answer.ts";
import { fetchPinnedCa, WrongServer } from "../../client/transport/pinning.ts";
import { ServerList } from "../../client/transport/server-list.ts";
import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import type { UpgradeRequest } from "../../schemas/entities/upgrade.ts";
import { MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import { isIngress } from "../../schemas/protocol/http.ts";
import { withSecret } from "../identity/secrets.ts";
import type { IdentityStore } from "../identity/store.ts";

/** Well above the time that the server spends checking for a duplicate host. */
const ADDRESS_TIMEOUT_MS = 15_000;
/** The head start is long enough that many hosts reconnecting at once do not double a busy server's handshakes. */
const TIMING = { headStartMs: 2000, timeoutMs: ADDRESS_TIMEOUT_MS };

/** One connection as this host. It is never reopened: work that uses it starts again on the next one. */
export interface ConnectedServer {
  url: string;
  connection: Connection<"host">;
  /** The events that the server pushes, the upgrade in each heartbeat's reply, and at last the next connection. */
  events: EventEmitter<{ event: [HostEvent]; upgrade: [UpgradeRequest | undefined]; replaced: [ConnectedServer] }>;
}

function noneReached(urls: string[], failures: Map<string, unknown>): Error {
  const errors = urls.toSorted().flatMap((url) => failures.get(url) ?? []);
  const message = [...new Set(errors.map(messageOf))].join(" ");
  return errors.every((error) => error instanceof WrongServer)
    ? new WrongServer(message)
    : new MusterError("unavailable", message);
}

/** Connects to the server that last worked, or else to a random one, so that hosts spread over the servers. */
export class Dialer {
  readonly #store: IdentityStore;
  readonly #servers: ServerList;
  #last: { id: string; events: ConnectedServer["events"] } | undefined;

  constructor(store: IdentityStore) {
    const { urls, learnt_urls: learnt } = store.current.server;
    this.#store = store;
    this.#servers = new ServerList(urls, { learnt, spread: true });
  }

  learn(servers: ServerAddress[]): void {
    if (!this.#servers.learn(servers)) return;
    void this.#store.remember(({ server }) => ({ server: { ...server, learnt_urls: this.#servers.learnt } }));
  }

  asJoiner(signal: AbortSignal): Promise<Connection<"join">> {
    return this.#connectToAny(signal, (endpoint) => Connection.open({ ...endpoint, scope: "join" }));
  }

  async asHost(signal: AbortSignal): Promise<ConnectedServer> {
    const id = this.#store.current.host_id;
    if (!id) throw new Error("A host connects only after it has joined.");
    const events: ConnectedServer["events"] = new EventEmitter();
    const onMessage = (_topic: string, event: unknown): boolean => events.emit("event", event as HostEvent);
    return this.#connectToAny(signal, async (endpoint) => {
      const ids = { id: randomBytes(12).toString("hex"), replaces: this.#last?.id };
      const connection = await withSecret(this.#store, (secret) =>
        Connection.open({
          ...endpoint,
          scope: "host",
          credential: { id, secret },
          ids,
          onMessage,
          keepaliveSeconds: 0,
        }),
      );
      // The agent may have been stopped while a rotated secret was being saved.
      if (signal.aborted) await connection.close();
      new FailoverMonitor(connection, this.#servers);
      const server = { url: endpoint.url, connection, events };
      this.#last?.events.emit("replaced", server);
      this.#last = { id: ids.id, events };
      return server;
    });
  }

  /** The pinned CA. The first call fetches it, by the fingerprint in the join string. An ingress needs none. */
  async #ca(signal: AbortSignal): Promise<string | undefined> {
    const { server } = this.#store.current;
    if (server.ca || server.urls.every(isIngress)) return server.ca;
    const urls = this.#servers.inOrder();
    const failures = new Map<string, unknown>();
    const reach = (url: string, attempt: AbortSignal): Promise<string> =>
      fetchPinnedCa(url, server.fingerprint, attempt);
    const found = await firstAnswer(urls, failures, { ...TIMING, reach, signal });
    if (!found) {
      signal.throwIfAborted();
      const error = noneReached(urls, failures);
      // A join string whose fingerprint matches at none of its addresses is wrong, so retrying cannot help.
      throw error instanceof WrongServer ? new Problem(error.message) : error;
    }
    this.#servers.prefer(found.url);
    await this.#store.save({ server: { ...server, ca: found.answer } });
    return found.answer;
  }

  async #connectToAny<T extends { url: string }>(signal: AbortSignal, logIn: (to: Endpoint) => Promise<T>): Promise<T> {
    const ca = await this.#ca(signal);
    const urls = this.#servers.inOrder();
    const failures = new Map<string, unknown>();
    const connected = await logInToAny(urls, failures, { ...TIMING, ca, signal, logIn });
    if (connected) {
      this.#servers.prefer(connected.url);
      return connected;
    }
    signal.throwIfAborted();
    throw noneReached(urls, failures);
  }
}
