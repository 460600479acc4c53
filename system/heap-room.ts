import { getHeapStatistics, setFlagsFromString } from "node:v8";

/** V8 collects everything after this much has been allocated outside its heap, whatever the heap's own limit. */
const ROOM_BYTES = 64 * 1024 * 1024;
/** A heap that would grow by less than this share is large enough for V8's own choice. */
const LEAST_PERCENT = 30;

let running = 0;

/**
 * Runs work that moves bytes in bulk. V8 counts buffers towards the heap's next full collection, and lets a small heap
 * grow by only 8 MiB, so that collecting would take half of the work's time. Meanwhile the heap may grow by `ROOM_BYTES`.
 */
export async function withHeapRoom<T>(work: () => Promise<T>): Promise<T> {
  if (running++ === 0) {
    const percent = Math.round((100 * ROOM_BYTES) / getHeapStatistics().used_heap_size);
    if (percent >= LEAST_PERCENT) setFlagsFromString(`--heap-growing-percent=${percent}`);
  }
  try {
    return await work();
  } finally {
    if (--running === 0) setFlagsFromString("--heap-growing-percent=0");
  }
}
