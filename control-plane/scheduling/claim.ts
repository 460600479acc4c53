import type { Assignment } from "../../schemas/entities/task.ts";
import type { HostActor } from "../hosts/actor.ts";

/** A host's request for work for one device, until it is answered. */
export class Claim {
  readonly actor: HostActor;
  readonly deviceId: string;
  readonly #resolve: (assignment: Assignment | null) => void;
  readonly #reject: (error: unknown) => void;
  #waitMs: number;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    actor: HostActor,
    deviceId: string,
    waitMs: number,
    resolve: (assignment: Assignment | null) => void,
    reject: (error: unknown) => void,
  ) {
    this.actor = actor;
    this.deviceId = deviceId;
    this.#waitMs = waitMs;
    this.#resolve = resolve;
    this.#reject = reject;
  }

  /** Whether it may still be parked. */
  get mayWait(): boolean {
    return this.#waitMs > 0;
  }

  /** The wait begins at the first call. A claim that finds work at once needs no timer. */
  onTimeout(listener: (claim: Claim) => void): void {
    this.#timer ??= setTimeout(() => {
      this.#waitMs = 0;
      listener(this);
    }, this.#waitMs).unref();
  }

  answer(assignment: Assignment | null): void {
    clearTimeout(this.#timer);
    this.#resolve(assignment);
  }

  fail(error: unknown): void {
    clearTimeout(this.#timer);
    this.#reject(error);
  }
}
