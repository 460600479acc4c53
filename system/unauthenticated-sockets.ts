import type { Socket } from "node:net";
import { limits } from "../schemas/limits.ts";

interface Entry {
  socket: Socket;
  deadline: NodeJS.Timeout | undefined;
}

/** The TCP socket and the TLS socket on top of it share nothing public but their addresses. */
export function socketKey(socket: Socket): string {
  return `${socket.remoteAddress} ${socket.remotePort} ${socket.localAddress}`;
}

/** Connections that have not authenticated yet, joining hosts included. Their number is limited. */
export class UnauthenticatedSockets {
  readonly #byKey = new Map<string, Entry>();
  readonly #lifeMs: number | undefined;

  /** With `lifeMs`, they are bounded in time too. */
  constructor(lifeMs?: number) {
    this.#lifeMs = lifeMs;
  }

  /** At the limit the oldest is closed, so that idle sockets cannot lock new clients out. */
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
