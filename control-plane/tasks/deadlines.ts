import { setTimeout as sleep } from "node:timers/promises";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { Database } from "../storage/database.ts";
import type { OverdueEntry, OverdueStore } from "./overdue-store.ts";

const TICK_MS = 200;
/** A tick that takes longer than this means that the server or its database stood still. */
const STALL_MS = 2000;
const SAVE_EVERY_MS = 1000;
/** The most serving time by which a deadline is postponed beyond `afterInterruptionMs`. It outlasts an eviction. */
const CAP_MS = 30_000;
/** How long the other servers leave a deadline to its owner. */
const STANDBY_MS = 1000;

export interface Deadline {
  /** Tells this deadline from earlier ones with its key, on any server and in any run. */
  stamp: number;
  /** How long from now. */
  ms: number;
  /** The least time that its holder gets after an interruption ends. */
  afterInterruptionMs: number;
  /** It was set during an interruption that has only now ended. */
  setWhileInterrupted: boolean;
  /** The server whose write set it. The others act only if that one does not. */
  owner: string | undefined;
  /** The only host that can meet it. If undefined, the holder is a client, which may be on any server. */
  hostId: string | undefined;
  /** Called until it resolves. It may wait behind a renewal that then fails, so it asks `stillDue` before it acts. */
  expire(stillDue: () => boolean): Promise<unknown>;
}

/** The availability of a set of servers. Times are on the monotonic clock. */
export interface Availability {
  /** The last moment at which one of them was not serving its clients. */
  absentAt: number;
  /** Each that still has clients has reported since this moment. */
  reportedAt: number;
}

/** The other servers on the database. cluster/index.ts implements it. */
export interface OtherServers {
  /** False while this server's own change stream lags, so that the answers may be out of date. */
  isCurrent(): boolean;
  isLive(serverId: string | undefined): boolean;
  /** Of these servers, or of all. */
  availability(serverIds: string[] | undefined): Availability;
  /** Reads which server a host last connected to. */
  serverOf(hostId: string): Promise<string | undefined>;
}

interface Armed extends Deadline {
  setAt: number;
  dueAt: number;
  /** The last moment at which this server itself was not serving. */
  interruptedAt: number;
  /** For how long a server has served since `dueAt`. */
  overdueMs: number;
  expiring: boolean;
  /** The servers other than the owner on which its host has been found. */
  movedTo?: string[];
}

/**
 * Timers that do not count a server's downtime against a host or client. They use the monotonic clock, and fire only
 * while this server serves. Each is postponed by this server's interruptions and by the absence of a server that its
 * holder may be using. The total is capped in serving time, so one outage may last any time, but a series may not.
 */
export class Deadlines {
  readonly #armed = new Map<string, Armed>();
  readonly #database: Database;
  readonly #overdue: OverdueStore;
  readonly #others: OtherServers | undefined;
  readonly #handleError: ErrorHandler;
  #failuresSeen = 0;
  #savedAt = -Infinity;
  #stopped = false;

  constructor(database: Database, overdue: OverdueStore, others: OtherServers | undefined, handleError: ErrorHandler) {
    this.#database = database;
    this.#overdue = overdue;
    this.#others = others;
    this.#handleError = handleError;
  }

  /** Call it once clients can connect. Until then, the server counts as interrupted. */
  start(): void {
    const now = performance.now();
    for (const armed of this.#armed.values()) armed.interruptedAt = now;
    this.#failuresSeen = this.#database.failures;
    void this.#run();
  }

  set(key: string, deadline: Deadline): void {
    const { ms, setWhileInterrupted } = deadline;
    const now = performance.now();
    this.#armed.set(key, {
      setAt: now,
      ...deadline,
      dueAt: now + ms,
      interruptedAt: setWhileInterrupted ? now : -Infinity,
      overdueMs: setWhileInterrupted ? this.#overdue.inheritedMs(`${key} ${deadline.stamp}`) : 0,
      expiring: false,
    });
  }

  clear(key: string): void {
    this.#armed.delete(key);
  }

  stop(): void {
    this.#stopped = true;
  }

  async #run(): Promise<void> {
    let postponed: OverdueEntry[] = [];
    while (!this.#stopped) {
      const previous = performance.now();
      await sleep(TICK_MS, undefined, { ref: false });
      if (this.#armed.size === 0 || this.#stopped) continue;
      const began = performance.now();
      const healthy = await this.#probe(postponed);
      const now = performance.now();
      if (this.#stopped) return;
      if (healthy && now - previous <= STALL_MS) postponed = this.#fireDue(began, now - previous);
      else for (const armed of this.#armed.values()) armed.interruptedAt = now;
    }
  }

  /** Whether a renewal could be stored now. While a deadline is postponed, only a successful write proves that. */
  async #probe(postponed: OverdueEntry[]): Promise<boolean> {
    const mustSave = postponed.length > 0 && performance.now() - this.#savedAt > SAVE_EVERY_MS;
    const answered = await (mustSave ? this.#save(postponed) : this.#database.reachable());
    const noneFailed = this.#database.failures === this.#failuresSeen;
    this.#failuresSeen = this.#database.failures;
    return answered && noneFailed && (this.#others?.isCurrent() ?? true);
  }

  async #save(postponed: OverdueEntry[]): Promise<boolean> {
    try {
      await this.#overdue.save(postponed);
      this.#savedAt = performance.now();
      return true;
    } catch (error) {
      if (!this.#stopped) this.#handleError(error);
      return false;
    }
  }

  /** Returns those that are due and have been postponed. */
  #fireDue(now: number, servedMs: number): OverdueEntry[] {
    const postponed: OverdueEntry[] = [];
    for (const [key, armed] of this.#armed) {
      if (armed.dueAt > now || armed.expiring) continue;
      armed.overdueMs += servedMs;
      const capped = armed.overdueMs >= armed.afterInterruptionMs + CAP_MS;
      if (capped || !this.#mustWait(armed, now)) void this.#fire(key, armed, capped);
      // A wait for another server's next report is too short to be worth a write.
      else if (armed.overdueMs > SAVE_EVERY_MS) postponed.push([`${key} ${armed.stamp}`, Math.round(armed.overdueMs)]);
    }
    return postponed;
  }

  #mustWait(armed: Armed, now: number): boolean {
    const { hostId, owner, movedTo = [], setAt, dueAt, interruptedAt, afterInterruptionMs } = armed;
    const used = hostId === undefined ? undefined : movedTo.concat(owner ?? []);
    const { absentAt = -Infinity, reportedAt = Infinity } = this.#others?.availability(used) ?? {};
    const standbyMs = this.#others?.isLive(owner) ? STANDBY_MS : 0;
    const lastInterruption = Math.max(interruptedAt, absentAt > setAt ? absentAt : -Infinity);
    // A server that has just died looks like any other, until it fails to report.
    return Math.max(dueAt, lastInterruption + afterInterruptionMs) > Math.min(now - standbyMs, reportedAt);
  }

  /** Whether its host turns out to be on another server than was known, whose absence would postpone it too. */
  async #hasMoved(armed: Armed): Promise<boolean> {
    const { hostId, owner, movedTo = [] } = armed;
    const serverId = hostId && (await this.#others?.serverOf(hostId));
    if (!serverId || serverId === owner || movedTo.includes(serverId)) return false;
    armed.movedTo = [...movedTo, serverId];
    return true;
  }

  async #fire(key: string, armed: Armed, capped: boolean): Promise<void> {
    armed.expiring = true;
    const failures = this.#failuresSeen;
    const stillDue = (): boolean => this.#database.failures === failures;
    const expire = async (): Promise<boolean> =>
      (capped || !(await this.#hasMoved(armed))) && armed.expire(stillDue).then(stillDue);
    // After an outage or a move it stays armed, and a later tick tries again.
    const settled = await expire().catch((error: unknown) => {
      return !this.#stopped && this.#handleError(error).code !== "unavailable";
    });
    if (settled && this.#armed.get(key) === armed) this.#armed.delete(key);
    armed.expiring = false;
  }
}
