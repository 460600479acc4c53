import { notifyAll } from "../../system/bugs.ts";

/** What each credential has open, over any transport, so that all of it can be cut at once. */
export class OpenConnections {
  readonly #byOwner = new Map<string, Set<{ close(): void }>>();

  /** Returns the way to take the connection off the list. */
  add(owner: string, close: () => void): () => void {
    const connection = { close };
    const connections = this.#byOwner.get(owner) ?? new Set();
    this.#byOwner.set(owner, connections.add(connection));
    return () => {
      if (connections.delete(connection) && connections.size === 0) this.#byOwner.delete(owner);
    };
  }

  owners(): string[] {
    return [...this.#byOwner.keys()];
  }

  cut(owner: string): void {
    notifyAll([...(this.#byOwner.get(owner) ?? [])].map(({ close }) => close));
  }
}
