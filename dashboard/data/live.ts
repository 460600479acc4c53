import { useEffect, useRef, useState } from "preact/hooks";
import { isRetryable } from "../../schemas/errors.ts";
import { never, pause } from "../../system/async.ts";
import { follow, refreshCount } from "./feed.ts";

const EVERY_MS = 2000;
const MIN_PAUSE_MS = 100;
/** A page pauses this many times as long as its request took, so open tabs cannot keep a slow server busy. */
const PAUSE_FACTOR = 4;

export interface Live<Value> {
  value?: Value | undefined;
  error?: unknown;
}

/**
 * Keeps an answer current while the tab is visible. It asks again when `key` changes, when a topic carries a change,
 * after an action, and every two seconds. The topics may depend on the answer. During an outage the last answer stays.
 */
export function useLive<Value>(
  load: () => Promise<Value>,
  key: string,
  topics?: string | ((value: Value) => string[]),
): Live<Value> {
  const [live, setLive] = useState<Live<Value>>({});
  const wake = useRef((): void => {});
  useEffect(() => {
    const leaving = new AbortController();
    const { signal } = leaving;
    const refresh = (): void => wake.current();

    async function poll(): Promise<void> {
      while (!signal.aborted) {
        const refreshed = new Promise<void>((resolve) => (wake.current = resolve));
        const began = performance.now();
        try {
          const value = await load();
          if (!signal.aborted) setLive({ value });
        } catch (error) {
          if (!signal.aborted) setLive((last) => (isRetryable(error) ? last : { error }));
        }
        const tookMs = performance.now() - began;
        const pauseMs = Math.min(10 * EVERY_MS, Math.max(EVERY_MS, PAUSE_FACTOR * tookMs));
        await pause(Math.min(EVERY_MS, Math.max(MIN_PAUSE_MS, tookMs)), never());
        await Promise.race([refreshed, ...(document.hidden ? [] : [pause(pauseMs, never())])]);
      }
    }

    const unsubscribe = refreshCount.subscribe(refresh);
    document.addEventListener("visibilitychange", refresh, { signal });
    void poll();
    return () => {
      leaving.abort();
      unsubscribe();
      refresh();
    };
  }, [key]);

  const followed = typeof topics === "function" ? live.value && topics(live.value).sort().join(" ") : topics;
  useEffect(() => (followed ? follow(followed.split(" "), { entity: () => wake.current() }) : undefined), [followed]);
  return live;
}
