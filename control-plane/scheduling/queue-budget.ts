import { getHeapStatistics } from "node:v8";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Operator } from "../model/operator.ts";
import type { WorkRecord } from "../model/work.ts";
import { heapBytesOf } from "./task-memory.ts";

const RETRY_AFTER_MS = 5000;
/** Memory holds this much more than submissions may fill, since tasks grow, and other servers accept some too. */
const SLACK_PERCENT = 5;

/** A key's share, and what is left of it, in bytes. */
export interface Room {
  share: number;
  left: number;
}

/** The rest of the heap is for hosts, requests in flight and garbage. */
function capacityOfHeap(): number {
  const spare = getHeapStatistics().heap_size_limit - limits.queueHeapSetAsideBytes;
  return Math.min(Math.max((spare * limits.queueHeapPercent) / 100, limits.queueLeastBytes), limits.queueMostBytes);
}

function mebibytes(bytes: number): string {
  return `${Number((bytes / 2 ** 20).toPrecision(3))} MiB`;
}

/**
 * Counts the memory that open tasks take, by key, and decides who may add to it. Each key has a share. Shares can add up
 * to more than the whole, so the last part of the queue is kept for keys that take little of it.
 */
export class QueueBudget {
  readonly #capacity = capacityOfHeap();
  readonly #byKey = new Map<string, { bytes: number; tasks: number }>();
  #bytes = 0;

  /** Counts one version of a task in place of another. Either may be missing. */
  replace(before: WorkRecord | undefined, after: WorkRecord | undefined): void {
    if (after) this.#count(after, 1);
    if (before) this.#count(before, -1);
  }

  /** As a percentage of the queue. */
  usedBy(keyId: string): number {
    return this.#percent(this.#byKey.get(keyId)?.bytes ?? 0);
  }

  /** Whether the key could submit now, but for its own share. */
  hasRoomFor(keyId: string): boolean {
    return this.#isBelowLimits(keyId, 1, 0);
  }

  /** Whether memory can take another of the key's stored tasks. It can take whatever would be accepted, and some more. */
  canHoldMore(keyId: string): boolean {
    return this.#isBelowLimits(keyId, 2, SLACK_PERCENT);
  }

  /** A key below its limits may submit a task of any size, so it can pass them by one task. */
  requireRoom({ keyId, queueShare }: Operator): Room {
    const share = (this.#capacity * queueShare) / 100;
    const left = share - (this.#byKey.get(keyId)?.bytes ?? 0);
    const overShare = left <= 0;
    if (!overShare && this.hasRoomFor(keyId)) return { left, share };
    const own = `${this.#byKey.get(keyId)?.tasks} unfinished tasks and reservations`;
    const capacity = mebibytes(this.#capacity);
    const cancel = `Wait for some to end, or cancel some. To cancel them all: \`muster tasks cancel --key ${keyId}\`.`;
    const seeKeys = "An admin can see which keys fill it with `muster keys list`.";
    let message = `The queue is full: unfinished tasks take its ${capacity}. Wait for some to end. ${seeKeys}`;
    if (overShare) {
      message = `Key ${keyId} has used its share of the queue, ${queueShare}% of ${capacity}, with ${own}. ${cancel} An admin can make a key with a larger share: \`muster keys create --queue-share\`.`;
    } else if (this.#percent(this.#bytes) < 100) {
      message = `The queue is over ${limits.crowdedQueuePercent}% full, and the rest is kept for keys that take under ${limits.crowdedKeyPercent}% of its ${capacity}. Key ${keyId} takes more, with ${own}. ${cancel} ${seeKeys}`;
    }
    throw new MusterError("rate_limited", message, RETRY_AFTER_MS);
  }

  #isBelowLimits(keyId: string, keyFactor: number, slackPercent: number): boolean {
    const takesLittle = this.usedBy(keyId) < keyFactor * limits.crowdedKeyPercent;
    return this.#percent(this.#bytes) < (takesLittle ? 100 : limits.crowdedQueuePercent) + slackPercent;
  }

  #percent(bytes: number): number {
    return (100 * bytes) / this.#capacity;
  }

  #count(task: WorkRecord, sign: 1 | -1): void {
    const bytes = sign * heapBytesOf(task);
    const used = this.#byKey.get(task.submitter) ?? { bytes: 0, tasks: 0 };
    this.#bytes += bytes;
    used.bytes += bytes;
    used.tasks += sign;
    if (used.tasks > 0) this.#byKey.set(task.submitter, used);
    else this.#byKey.delete(task.submitter);
  }
}
