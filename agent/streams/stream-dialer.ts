import type { Logger } from "pino";
import type { WebSocket } from "ws";
import { MusterError, messageOf } from "../../schemas/errors.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import type { StreamRequest } from "../../schemas/protocol/stream.ts";
import { isAbortOf, isProblem, reportUnless } from "../../system/bugs.ts";
import type { ServerLink } from "../connection/server-link.ts";
import type { IdentityStore } from "../identity/store.ts";

/** Longer than the server keeps repeating a `dial` event. */
const TICKET_MEMORY_MS = 30_000;

type DialEvent = Extract<HostEvent, { type: "dial" }>;

/** Takes over a stream from the task's owner. It throws to refuse. `ended` aborts when the action is over. */
export type StreamHandler = (socket: WebSocket, request: StreamRequest, ended: AbortSignal) => unknown;

/** On a `dial` event, opens a WebSocket to the server's relay, and hands it to the running action that it is for. */
export class StreamDialer {
  readonly #serverLink: ServerLink;
  readonly #store: IdentityStore;
  readonly #log: Logger;
  readonly #actions = new Map<string, { handler: StreamHandler; ended?: AbortController }>();
  readonly #tickets = new Set<string>();

  constructor(serverLink: ServerLink, store: IdentityStore, log: Logger) {
    this.#serverLink = serverLink;
    this.#store = store;
    this.#log = log;
    serverLink.on("event", (event) => event?.type === "dial" && void this.#dial(event));
  }

  /** Accepts streams for a lease until the work settles. */
  async acceptDuring<T>(leaseId: string, handler: StreamHandler, work: () => Promise<T>): Promise<T> {
    this.#actions.set(leaseId, { handler });
    try {
      return await work();
    } finally {
      this.#actions.get(leaseId)?.ended?.abort();
      this.#actions.delete(leaseId);
    }
  }

  async #dial({ lease_id, ticket, open }: DialEvent): Promise<void> {
    const action = this.#actions.get(lease_id);
    if (!action || this.#tickets.has(ticket)) return;
    this.#tickets.add(ticket);
    setTimeout(() => this.#tickets.delete(ticket), TICKET_MEMORY_MS).unref();
    action.ended ??= new AbortController();
    const ended = AbortSignal.any([action.ended.signal]);
    try {
      const { openStreamSocket, sendMessage } = await import("../../client/console/stream-socket.ts");
      const url = await this.#serverLink.retryUntilAnswered(async (server) => server.url, { signal: ended });
      const socket = await openStreamSocket({ url, ca: this.#store.current.server.ca }, ended);
      sendMessage(socket, { ticket });
      const terminate = (): void => socket.terminate();
      ended.addEventListener("abort", terminate);
      socket.once("close", () => ended.removeEventListener("abort", terminate));
      try {
        ended.throwIfAborted();
        await action.handler(socket, open, ended);
      } catch (error) {
        reportUnless(error, isProblem, isAbortOf(ended));
        const code = error instanceof MusterError ? error.code : "unavailable";
        sendMessage(socket, { type: "end", code, message: messageOf(error) });
        socket.close();
      }
    } catch (error) {
      if (!ended.aborted) this.#log.warn(`A ${open.type} could not be connected. ${messageOf(error)}`);
    }
  }
}
