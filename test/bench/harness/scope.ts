/** Holds what has been started, and ends it in reverse order. */
export class Scope {
  readonly #endings: (() => unknown)[] = [];
  #closed = false;

  /** Work that has outlived its scope, past a deadline, is stopped here. */
  defer(end: () => unknown): void {
    if (this.#closed) {
      end();
      throw new Error("The scenario has already ended.");
    }
    this.#endings.push(end);
  }

  async close(): Promise<void> {
    this.#closed = true;
    const failures = [];
    for (const end of this.#endings.splice(0).reverse()) {
      try {
        await end();
      } catch (error) {
        failures.push(error);
      }
    }
    if (failures.length > 0) throw failures[0];
  }
}

/** Runs `work` in a scope of its own, and gives up on it after `limitMs`. */
export async function scoped<T>(limitMs: number, work: (scope: Scope) => Promise<T>): Promise<T> {
  const scope = new Scope();
  const deadline = new Promise<never>((_, reject) => {
    const timer = setTimeout(() => reject(new Error(`Not done after ${limitMs / 1000} s.`)), limitMs);
    scope.defer(() => clearTimeout(timer));
  });
  try {
    return await Promise.race([work(scope), deadline]);
  } finally {
    await scope.close();
  }
}

/** A step that is taken once, by whoever needs it first. */
export function lazy<T>(step: () => Promise<T>): () => Promise<T> {
  let outcome: Promise<T> | undefined;
  return () => (outcome ??= step());
}
