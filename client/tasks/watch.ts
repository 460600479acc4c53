import { setTimeout as sleep } from "node:timers/promises";
import type { FleetEntities } from "../../schemas/entities/fleet-topics.ts";
import type { Profile } from "../../schemas/entities/profile.ts";
import { isRetryable, MusterError } from "../../schemas/errors.ts";
import { ID, NOT_AN_ID } from "../../schemas/patterns.ts";
import { FLEET_SYNCED, type FleetKind, fleetKindOf, fleetTopic, goneTopic } from "../../schemas/protocol/topics.ts";
import { ignoring, isAbort } from "../../system/bugs.ts";
import { backoffMs } from "../transport/backoff.ts";
import { dial } from "../transport/dial.ts";
import type { ServerList } from "../transport/server-list.ts";
import { WatchedTasks } from "./watched-tasks.ts";

/** A reader that falls this far behind is disconnected, and starts again from the current state once it catches up. */
const MAX_UNREAD_EVENTS = 200_000;

export type FleetEvent<Kind extends FleetKind = FleetKind> =
  | { [K in Kind]: { kind: K; entity: FleetEntities[K] } }[Kind]
  /** All that existed when the watch began, or resumed, has been delivered. */
  | { kind: "synced" };

/** A host or device that was deleted, or has left the key's pools. */
interface GoneEvent {
  kind: "gone";
  id: string;
}

export interface WatchOptions {
  /** Only the entity with this id. */
  id?: string;
  signal?: AbortSignal;
  /** Called once for each outage. */
  onRetry?: (error: Error) => void;
  /** Called, in order with the events, for a host or device that was yielded and then deleted or moved out of the key's pools. */
  onGone?: (id: string) => void;
}

/** The events of one connection. Once all that arrived on it has been yielded, this throws the reason that it ended. */
async function* eventsOfConnection(
  profile: Profile,
  servers: ServerList,
  filters: string[],
  watched: WatchedTasks | undefined,
  signal: AbortSignal | undefined,
): AsyncGenerator<FleetEvent | GoneEvent> {
  let unread: (FleetEvent | GoneEvent)[] = [];
  let wake = (): void => {};
  const disconnect = (): void => void connection.close();
  const onMessage = (topic: string, entity: unknown): void => {
    const kind = topic === FLEET_SYNCED ? "synced" : (fleetKindOf(topic) as FleetKind | "gone");
    if (kind === "gone") unread.push({ kind, id: (entity as GoneEvent).id });
    else unread.push((kind === "synced" ? { kind } : { kind, entity }) as FleetEvent);
    if (unread.length > MAX_UNREAD_EVENTS) disconnect();
    wake();
  };
  const { connection } = await dial(profile, servers, { onMessage, signal });
  void connection.closed.then(() => wake());
  signal?.addEventListener("abort", disconnect);
  try {
    if (signal?.aborted) return;
    await watched?.connected(connection);
    await connection.subscribe(filters);
    while (connection.open || unread.length > 0) {
      if (unread.length === 0) await new Promise<void>((resolve) => (wake = resolve));
      const events = unread;
      unread = [];
      for (const event of events) {
        if (event.kind === "synced" && watched) {
          for await (const entity of watched.missed(connection))
            if (watched.record(entity)) yield { kind: "tasks", entity };
        }
        if (event.kind !== "tasks" || !watched || watched.record(event.entity)) yield event;
      }
    }
    throw await connection.closed;
  } finally {
    signal?.removeEventListener("abort", disconnect);
    await connection.close();
  }
}

/** Yields what exists, then `synced`, then each change. After a gap it does so again, with the tasks that ended in it. */
export async function* watchFleet<Kind extends FleetKind>(
  profile: Profile,
  servers: ServerList,
  kinds: Kind[],
  { id, signal, onRetry, onGone }: WatchOptions,
): AsyncGenerator<FleetEvent<Kind>> {
  if (id !== undefined && !(typeof id === "string" && ID.test(id)))
    throw new MusterError("invalid_request", `id: ${NOT_AN_ID}`);
  const filters = [...kinds.map((kind) => fleetTopic(kind, id ?? "+")), FLEET_SYNCED];
  if (onGone) filters.push(...kinds.map((kind) => goneTopic(kind, id ?? "+")));
  // The snapshot of one task holds it even once it has ended.
  const watched = id === undefined && kinds.includes("tasks" as Kind) ? new WatchedTasks() : undefined;
  for (let failures = 0; !signal?.aborted; failures++) {
    try {
      for await (const event of eventsOfConnection(profile, servers, filters, watched, signal)) {
        if (signal?.aborted) return;
        if (event.kind === "synced") failures = 0;
        if (event.kind === "gone") onGone?.(event.id);
        else yield event as FleetEvent<Kind>;
      }
    } catch (error) {
      if (!isRetryable(error)) throw error;
      if (failures === 0 && !signal?.aborted) onRetry?.(error as Error);
    }
    await sleep(backoffMs(failures), undefined, { signal }).catch(ignoring(isAbort));
  }
}
