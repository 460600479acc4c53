/** Runs jobs one at a time for each key, in the order given. Keys do not wait for each other. */
export class KeyedQueue<Result = unknown> {
  readonly #tails = new Map<string, Promise<Result | undefined>>();

  /** The job gets the result of the one that it waited for, if there was one and it succeeded. */
  run<Own extends Result>(key: string, job: (previous: Result | undefined) => Promise<Own>): Promise<Own> {
    const result = this.#tails.get(key)?.then(job) ?? job(undefined);
    const release = (value?: Result): Result | undefined => {
      if (this.#tails.get(key) === tail) this.#tails.delete(key);
      return value;
    };
    const tail: Promise<Result | undefined> = result.then(release, () => release());
    this.#tails.set(key, tail);
    return result;
  }
}
