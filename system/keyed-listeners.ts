import { notifyAll } from "./bugs.ts";

/** Listeners grouped by a key, such as an id. A key takes no memory once its last listener is removed. */
export class KeyedListeners<News = void> {
  readonly #byKey = new Map<string, Set<(news: News) => void>>();

  /** Returns a function that removes the listener. */
  add(key: string, listener: (news: News) => void): () => void {
    const listeners = this.#byKey.get(key) ?? new Set();
    this.#byKey.set(key, listeners.add(listener));
    return () => {
      if (listeners.delete(listener) && listeners.size === 0) this.#byKey.delete(key);
    };
  }

  keys(): string[] {
    return [...this.#byKey.keys()];
  }

  notify(key: string, news: News): void {
    const listeners = this.#byKey.get(key);
    if (listeners) notifyAll([...listeners], news);
  }
}
