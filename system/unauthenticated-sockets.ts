import type { Socket } from "node:net";
import { limits } from "../schemas/limits.ts";

interface Stranger {
  socket: Socket;
  deadline: NodeJS.Timeout | undefined;
}

/** The TCP socket and the TLS socket on top of it share nothing public but their addresses. */
export function socketKey(socket: Socket): string {
  return `${socket.remoteAddress} ${socket.remotePort} ${socket.localAddress}`;
}

/** Connections that have proved nothing yet, joining hosts included. They are bounded in number. */
export class UnauthenticatedSockets {
  readonly #byKey = new Map<string, Stranger>();
  readonly #lifeMs: number | undefined;

  /** With `lifeMs`, they are bounded in time too. */
  constructor(lifeMs?: number) {
    this.#lifeMs = lifeMs;
  }

  /** When there are too many the oldest goes, so that idle sockets cannot keep a newcomer out. */
  add(socket: Socket): void {
    const key = socketKey(socket);
    this.#drop(key);
    if (this.#byKey.size >= limits.anonymousConnections) this.#drop(this.#byKey.keys().next().value as string);
    const deadline = this.#lifeMs ? setTimeout(() => this.#drop(key), this.#lifeMs) : undefined;
    this.#byKey.set(key, { socket, deadline });
    socket.once("close", () => {
      if (this.#byKey.get(key)?.socket === socket) this.forget(key);
    });
  }

  forget(key: string): void {
    clearTimeout(this.#byKey.get(key)?.deadline);
    this.#byKey.delete(key);
  }

  dropAll(): void {
    for (const key of this.#byKey.keys()) this.#drop(key);
  }

  #drop(key: string): void {
    this.#byKey.get(key)?.socket.destroy();
    this.forget(key);
  }
}
