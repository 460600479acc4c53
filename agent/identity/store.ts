import pLimit from "p-limit";
import type { Logger } from "pino";
import { messageOf } from "../../schemas/errors.ts";
import { type Identity, writeIdentity } from "./file.ts";

/** A change to part of a field is a function, so that it cannot undo another that was still being written. */
type Change = Partial<Identity> | ((current: Identity) => Partial<Identity>);

/** The identity of a running agent. Changes apply one at a time; a field set to undefined is removed. */
export class IdentityStore {
  readonly stateDir: string;
  readonly #log: Logger;
  #current: Identity;
  readonly #mutex = pLimit(1);

  constructor(stateDir: string, saved: Identity, log: Logger) {
    this.stateDir = stateDir;
    this.#current = saved;
    this.#log = log;
  }

  get current(): Readonly<Identity> {
    return this.#current;
  }

  /** The change takes effect only once it is on disk. Rejects with a Problem otherwise. */
  save(change: Change): Promise<void> {
    return this.#apply(change, (error) => Promise.reject(error));
  }

  /** For a change that the next start could work out again: it takes effect even if the disk refuses it. */
  remember(change: Change): Promise<void> {
    return this.#apply(change, async (error) => this.#log.warn(messageOf(error)));
  }

  /** Resolves once no write is under way. */
  async settled(): Promise<void> {
    await this.#mutex(() => {});
  }

  #apply(change: Change, onFailure: (error: unknown) => Promise<void>): Promise<void> {
    return this.#mutex(async () => {
      const next = { ...this.#current, ...(typeof change === "function" ? change(this.#current) : change) };
      if (JSON.stringify(next) === JSON.stringify(this.#current)) return;
      await writeIdentity(this.stateDir, next).catch(onFailure);
      this.#current = next;
    });
  }
}
