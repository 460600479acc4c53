import { getHeapStatistics, setFlagsFromString } from "node:v8";

/** V8 collects everything after this much has been allocated outside its heap, whatever the heap's own limit. */
const ROOM_BYTES = 64 * 1024 * 1024;
/** A heap that would grow by less than this share is large enough for V8's own choice. */
const LEAST_PERCENT = 30;

let allowed = false;
let running = 0;

/** V8's flags hold for the whole process, so the command calls this, and the library never does. */
export function allowHeapRoom(): void {
  allowed = true;
}

/**
 * Runs work that moves bytes in bulk. V8 counts buffers towards the heap's next full collection, and lets a small heap
 * grow by only 8 MiB, so that collecting would take half of the work's time. Meanwhile the heap may grow by `ROOM_BYTES`.
 */
export async function withHeapRoom<T>(work: () => Promise<T>): Promise<T> {
  if (!allowed) return work();
  running++;
  const percent = Math.round((100 * ROOM_BYTES) / getHeapStatistics().used_heap_size);
  setFlagsFromString(`--heap-growing-percent=${percent >= LEAST_PERCENT ? percent : 0}`);
  try {
    return await work();
  } finally {
    if (--running === 0) setFlagsFromString("--heap-growing-percent=0");
  }
}
