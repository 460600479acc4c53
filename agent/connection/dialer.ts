import { EventEmitter } from "node:events";
import { Connection } from "../../client/connection.ts";
import { fetchPinnedCa, WrongServer } from "../../client/pinning.ts";
import { ConnectionRefused, MusterError, messageOf, Problem } from "../../schemas/errors.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import { withSecret } from "../identity/secrets.ts";
import type { IdentityStore } from "../identity/store.ts";

/** Short enough that a silent address does not hold up the next, and well above the server's probe for a twin. */
const ADDRESS_TIMEOUT_MS = 15_000;

/** One connection as this host. It is never reopened: whatever works over it is started anew with the next. */
export interface Link {
  url: string;
  connection: Connection<"host">;
  /** What the server pushes. */
  events: EventEmitter<{ event: [HostEvent] }>;
}

/** Whether the fault lies with one address, so that another may do better. */
function isLocalToAddress(error: unknown): boolean {
  if (error instanceof ConnectionRefused) return error.reason === "unavailable";
  return error instanceof WrongServer || (error instanceof MusterError && error.code === "unavailable");
}

/** Reaches the server through any of its addresses, starting with the one that last worked. */
export class Dialer {
  readonly #store: IdentityStore;
  #lastGoodUrl: string | undefined;

  constructor(store: IdentityStore) {
    this.#store = store;
  }

  /** Pins the server first, if that is still to do. */
  async asJoiner(signal: AbortSignal): Promise<Connection<"join">> {
    const ca = await this.#ca(signal);
    return this.#anyAddress(signal, (url) =>
      Connection.open({ url, ca, scope: "join", connectTimeoutMs: ADDRESS_TIMEOUT_MS, signal }),
    );
  }

  async asHost(signal: AbortSignal): Promise<Link> {
    const ca = await this.#ca(signal);
    const id = this.#store.current.host_id;
    if (!id) throw new Error("A host connects only after it has joined.");
    const events: Link["events"] = new EventEmitter();
    return this.#anyAddress(signal, async (url) => {
      const connection = await withSecret(this.#store, (secret) =>
        Connection.open({
          url,
          ca,
          scope: "host",
          credential: { id, secret },
          onMessage: (_topic, event) => events.emit("event", event as HostEvent),
          keepaliveSeconds: 0,
          connectTimeoutMs: ADDRESS_TIMEOUT_MS,
          signal,
        }),
      );
      // The agent may have been stopped while a rotated secret was being saved.
      if (signal.aborted) await connection.close();
      return { url, connection, events };
    });
  }

  async #ca(signal: AbortSignal): Promise<string> {
    const { server } = this.#store.current;
    if (server.ca) return server.ca;
    const ca = await this.#anyAddress(signal, (url) => findCa(url, server.fingerprint, signal)).catch(
      (error: unknown) => {
        // A join string that fits none of its own addresses will not improve with time.
        throw error instanceof WrongServer ? new Problem(error.message) : error;
      },
    );
    await this.#store.save({ server: { ...server, ca } });
    return ca;
  }

  async #anyAddress<T>(signal: AbortSignal, attempt: (url: string) => Promise<T>): Promise<T> {
    const { urls } = this.#store.current.server;
    const failures: unknown[] = [];
    for (const url of new Set([this.#lastGoodUrl ?? [], urls].flat())) {
      signal.throwIfAborted();
      try {
        const result = await attempt(url);
        this.#lastGoodUrl = url;
        return result;
      } catch (error) {
        if (!isLocalToAddress(error)) throw error;
        failures.push(error);
      }
    }
    const message = [...new Set(failures.map(messageOf))].join(" ");
    throw failures.every((error) => error instanceof WrongServer)
      ? new WrongServer(message)
      : new MusterError("unavailable", message);
  }
}

/** `fetchPinnedCa` with a deadline. */
export async function findCa(url: string, fingerprint: string, signal?: AbortSignal): Promise<string> {
  const abandon = new AbortController();
  const abort = (): void => abandon.abort();
  const deadline = setTimeout(abort, ADDRESS_TIMEOUT_MS);
  signal?.addEventListener("abort", abort);
  try {
    return await fetchPinnedCa(url, fingerprint, abandon.signal);
  } finally {
    clearTimeout(deadline);
    signal?.removeEventListener("abort", abort);
  }
}
