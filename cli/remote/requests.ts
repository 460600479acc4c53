import { type Controller, connect } from "../../client/index.ts";
import { localProfilePath, openProfile } from "../../client/profile.ts";
import { Interrupted } from "../exit-codes.ts";
import { stopping } from "../stop-signal.ts";
import { printToStderr, waitingFor } from "../terminal.ts";
import type { RemoteFlags } from "./flags.ts";
import { watchServerWaits } from "./server-waits.ts";

const OLD_CA =
  "The fleet has a new CA, and this profile cannot be updated where it is kept. Before the old CA is retired, " +
  "replace the profile with what `muster ca profile` prints.";

/** Every command reaches the server through this, so each says when it waits for it, and gives up after a signal. */
export async function withController<Result>(
  flags: RemoteFlags,
  work: (controller: Controller) => Promise<Result>,
  { warnOfOldCa = true } = {},
): Promise<Result> {
  const profile = await openProfile(flags.profile ?? localProfilePath(flags.dataDir));
  const connecting = connect(profile, { signal: stopping }).catch(async (error: unknown) =>
    (await import("./outage-cause.ts")).rethrowWithCause(error, profile, stopping),
  );
  const controller = await waitingFor(`a connection to ${profile.urls.join(" or ")}`, connecting).catch(
    (error: unknown) => Promise.reject(stopping.aborted ? new Interrupted("Stopped while connecting.") : error),
  );
  const stopWatching = watchServerWaits(controller);
  try {
    return await work(controller);
  } finally {
    stopWatching();
    await controller.close();
    if (profile.outdated && warnOfOldCa) printToStderr(OLD_CA);
  }
}

export async function collect<Item>(items: AsyncIterable<Item>): Promise<Item[]> {
  const all: Item[] = [];
  for await (const item of items) all.push(item);
  return all;
}

/** Enough requests at once to fill the server's batches, and few enough to stay within its mailbox. */
const REQUESTS_AT_ONCE = 1000;

export function chunks<Item>(items: Item[], size = REQUESTS_AT_ONCE): Item[][] {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, index) =>
    items.slice(index * size, (index + 1) * size),
  );
}

export async function settleAll<Item, Result>(
  items: Item[],
  request: (item: Item) => Promise<Result>,
): Promise<PromiseSettledResult<Result>[]> {
  const outcomes: PromiseSettledResult<Result>[] = [];
  for (const chunk of chunks(items)) outcomes.push(...(await Promise.allSettled(chunk.map(request))));
  return outcomes;
}
