import { MongoNetworkTimeoutError } from "mongodb";
import { isOutage } from "./outages.ts";

const MOST_PER_BATCH = 1000;
const MIN_CONCURRENT_BATCH = 200;
/** The driver waits for ever on a socket that closes just as it is written to, which would block every later batch. */
const BATCH_TIMEOUT_MS = 12_000;

interface Waiting<Input, Output> {
  input: Input;
  resolve(output: Output): void;
  reject(error: unknown): void;
}

/**
 * Group commit: whatever arrives while one batch is in flight becomes the next. There is no timer, so a lone request is
 * not delayed. `run` returns one output or error for each input, in order. With `concurrency` above 1, a large backlog
 * starts another batch at once, so that this process prepares one while the database works on the other.
 */
export function batched<Input, Output>(
  run: (inputs: Input[], signal: AbortSignal) => Promise<(Output | Error)[]>,
  concurrency = 1,
): (input: Input) => Promise<Output> {
  const waiting: Waiting<Input, Output>[] = [];
  let running = 0;
  let starting = false;

  async function drain(): Promise<void> {
    starting = false;
    while (waiting.length >= (running > 1 ? MIN_CONCURRENT_BATCH : 1)) {
      const batch = waiting.splice(0, MOST_PER_BATCH);
      const overdue = new AbortController();
      const timer = setTimeout(
        () => overdue.abort(new MongoNetworkTimeoutError("No answer in time")),
        BATCH_TIMEOUT_MS,
      );
      try {
        const outputs = await run(
          batch.map(({ input }) => input),
          overdue.signal,
        );
        batch.forEach(({ resolve, reject }, index) => {
          const output = outputs[index] as Output | Error;
          if (output instanceof Error) reject(output);
          else resolve(output);
        });
      } catch (error) {
        // In an outage those behind fail too. Otherwise each batch would wait out its own timeout.
        for (const { reject } of isOutage(error) ? batch.concat(waiting.splice(0)) : batch) reject(error);
      }
      clearTimeout(timer);
      // Callers that follow one result with another request get into the next batch.
      await new Promise(setImmediate);
    }
    running--;
  }

  return (input) =>
    new Promise((resolve, reject) => {
      waiting.push({ input, resolve, reject });
      if (starting || running === concurrency || (running > 0 && waiting.length < MIN_CONCURRENT_BATCH)) return;
      running++;
      starting = true;
      setImmediate(drain);
    });
}
