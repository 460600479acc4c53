import { useEffect, useState } from "preact/hooks";
import { firstPages } from "../../client/first-pages.ts";
import { isRetryable } from "../../schemas/errors.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import { never, pause } from "../../system/async.ts";
import { follow, refreshCount } from "./feed.ts";

const EVERY_MS = 2000;
const MIN_PAUSE_MS = 100;
/** A page pauses this many times as long as its request took, so open tabs cannot keep a slow server busy. */
const PAUSE_FACTOR = 4;

export interface Live<Value> {
  value?: Value;
  error?: unknown;
}

/**
 * Keeps an answer current while the tab is visible. It asks again when `key` changes, when `topic` carries a change,
 * after an action, and every two seconds. During an outage the last answer stays.
 */
export function useLive<Value>(load: () => Promise<Value>, key: string, topic?: string): Live<Value> {
  const [live, setLive] = useState<Live<Value>>({});
  useEffect(() => {
    let active = true;
    let wake = (): void => {};
    const refresh = (): void => wake();

    async function poll(): Promise<void> {
      while (active) {
        const refreshed = new Promise<void>((resolve) => (wake = resolve));
        const began = performance.now();
        try {
          const value = await load();
          if (active) setLive({ value });
        } catch (error) {
          if (active) setLive((last) => (isRetryable(error) ? last : { error }));
        }
        const pauseMs = Math.min(10 * EVERY_MS, PAUSE_FACTOR * (performance.now() - began));
        await pause(MIN_PAUSE_MS, never());
        await Promise.race([refreshed, ...(document.hidden ? [] : [pause(Math.max(EVERY_MS, pauseMs), never())])]);
      }
    }

    const stops = [refreshCount.subscribe(refresh), topic ? follow([topic], { entity: refresh }) : undefined];
    document.addEventListener("visibilitychange", refresh);
    void poll();
    return () => {
      active = false;
      for (const stop of stops) stop?.();
      document.removeEventListener("visibilitychange", refresh);
      refresh();
    };
  }, [key, topic]);
  return live;
}

export interface LivePages<Item> extends Live<Item[]> {
  /** Present while there are older items. */
  showMore: (() => void) | undefined;
}

/** `useLive` for a list that the server gives newest first, a page at a time. */
export function useLivePages<Item>(load: (cursor?: string) => Promise<Page<Item>>, key: string): LivePages<Item> {
  const [wanted, setWanted] = useState({ key, pages: 1 });
  const pages = wanted.key === key ? wanted.pages : 1;
  const { value, error } = useLive(() => firstPages(load, { maxPages: pages }), `${pages} ${key}`);
  return {
    value: value?.items,
    error,
    showMore: value?.cursor ? () => setWanted({ key, pages: pages + 1 }) : undefined,
  };
}
