// An upper bound on the heap that an open task takes, in the cache, the queue and the deadlines together.
// test/control-plane/scheduling/task-memory.test.ts compares it with the real heap.
import { limits } from "../../schemas/limits.ts";
import { type AttemptReport, isGroup, termsOf, type WorkRecord } from "../model/work.ts";

/** The record with its fields of fixed size, its places in the cache and the queue, and a group of its own. */
const TASK_BYTES = 2400;
const DEADLINE_BYTES = 1200;
/** A history entry, an attempt, a lease or a file, without its free text. */
const ENTRY_BYTES = 500;
/** A label's property, with the hidden class that a new key makes, and the headers of its strings. */
const LABEL_BYTES = 300;
/** Each short value in a list becomes a string of its own. */
const BYTES_PER_SELECTOR_CHARACTER = 24;
/** A term with a list, which starts with room for 17 values. */
const SELECTOR_LIST_BYTES = 200;

/** One character beyond Latin-1 makes V8 use two bytes for each, in that string and in any made from it. */
function textBytes(text: string | undefined): number {
  return 2 * (text?.length ?? 0);
}

function selectorBytes(selector = ""): number {
  const lists = selector.split("(", limits.selectorTerms + 1).length - 1;
  return BYTES_PER_SELECTOR_CHARACTER * selector.length + SELECTOR_LIST_BYTES * lists;
}

function reportBytes({ message, output, files = [] }: AttemptReport): number {
  let bytes = 2 * ENTRY_BYTES + textBytes(message) + textBytes(output);
  for (const { path } of files) bytes += ENTRY_BYTES + textBytes(path);
  return bytes;
}

export function heapBytesOf(task: WorkRecord): number {
  const { params, files } = termsOf(task);
  let bytes = TASK_BYTES + textBytes(params) + textBytes(task.idempotency_key);
  bytes += selectorBytes(task.selector) + LABEL_BYTES * (task.refused_by?.length ?? 0);
  // A role has its target, its member's entry and its lock. The member is counted by itself.
  if (isGroup(task)) for (const { selector } of task.roles) bytes += 3 * ENTRY_BYTES + selectorBytes(selector);
  // Each label is held twice: as a property and as a tag.
  for (const tag of task.tags) bytes += LABEL_BYTES + 2 * textBytes(tag);
  for (const name in files) bytes += ENTRY_BYTES + LABEL_BYTES + textBytes(files[name]?.filename);
  for (const { cause } of task.history) bytes += ENTRY_BYTES + textBytes(cause);
  for (const attempt of task.attempts)
    bytes += reportBytes(attempt) + textBytes(attempt.upload_error) + (attempt.late ? reportBytes(attempt.late) : 0);
  bytes += ENTRY_BYTES * (task.withdrawn?.length ?? 0);
  if (task.start_by) bytes += DEADLINE_BYTES;
  if (task.client_expires_at) bytes += DEADLINE_BYTES;
  if (task.upload_expires_at) bytes += DEADLINE_BYTES;
  // The lease's own deadline, and that of the time limit or the hold.
  if (task.lease) bytes += ENTRY_BYTES + 2 * DEADLINE_BYTES;
  return bytes;
}
