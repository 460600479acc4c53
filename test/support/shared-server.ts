import type { TestFn } from "ava";
import { anotherDatabase, startServer } from "./server.ts";

/** One server for a whole test file. */
export async function sharedServer(test: TestFn, options = {}) {
  const server = await startServer(options);
  test.after.always(() => server.dispose());
  return server;
}

/** A server with an empty database on the shared server's MongoDB, for one test. */
export async function ownServer(t, shared, ...args: string[]) {
  const server = await startServer({ args, mongoUri: anotherDatabase(shared) });
  t.teardown(() => server.dispose());
  return server;
}
