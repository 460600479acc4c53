import { setTimeout as sleep } from "node:timers/promises";
import { MusterError } from "../schemas/errors.ts";
import { describeFaults, id as idField } from "../schemas/fields.ts";
import type { FleetEntities } from "../schemas/fleet.ts";
import type { Profile } from "../schemas/profile.ts";
import { FLEET_SYNCED, type FleetKind, fleetKindOf, fleetTopic } from "../schemas/topics.ts";
import { backoffMs } from "./backoff.ts";
import type { Connection } from "./connection.ts";
import { dial, isPassing } from "./dial.ts";

/** A reader that falls this far behind is disconnected, and starts again from the current state once it catches up. */
const MOST_UNREAD_EVENTS = 200_000;

export type FleetEvent<Kind extends FleetKind = FleetKind> =
  | { [K in Kind]: { kind: K; entity: FleetEntities[K] } }[Kind]
  /** All that existed when the watch began, or resumed, has been delivered. */
  | { kind: "synced" };

export interface WatchOptions {
  /** Only the entity with this id. */
  id?: string;
  signal?: AbortSignal;
}

/** Yields what exists, then `synced`, then each change. After a lost connection it does the same again. */
export async function* watchFleet<Kind extends FleetKind>(
  profile: Profile,
  kinds: Kind[],
  { id, signal }: WatchOptions,
): AsyncGenerator<FleetEvent<Kind>> {
  const fault = idField.optional().safeParse(id).error;
  if (fault) throw new MusterError("invalid_request", `id: ${describeFaults(fault)}`);
  let unread: FleetEvent<Kind>[] = [];
  let wake = (): void => {};
  let connection: Connection<"controller"> | undefined;
  const disconnect = (): void => void connection?.close();
  const onMessage = (topic: string, entity: unknown): void => {
    unread.push(
      (topic === FLEET_SYNCED ? { kind: "synced" } : { kind: fleetKindOf(topic), entity }) as FleetEvent<Kind>,
    );
    if (unread.length > MOST_UNREAD_EVENTS) disconnect();
    wake();
  };

  signal?.addEventListener("abort", disconnect);
  try {
    for (let failures = 0; !signal?.aborted; failures++) {
      try {
        connection = await dial(profile, { onMessage, signal });
        void connection.closed.then(() => wake());
        await connection.subscribe([...kinds.map((kind) => fleetTopic(kind, id ?? "+")), FLEET_SYNCED]);
        failures = 0;
      } catch (error) {
        if (!isPassing(error)) throw error;
      }
      while (!signal?.aborted && (connection?.open || unread.length > 0)) {
        if (unread.length === 0) await new Promise<void>((resolve) => (wake = resolve));
        const events = unread;
        unread = [];
        for (const event of events) if (!signal?.aborted) yield event;
      }
      await sleep(backoffMs(failures), undefined, { signal }).catch(() => {});
    }
  } finally {
    signal?.removeEventListener("abort", disconnect);
    await connection?.close();
  }
}
