import { isFinal } from "../../schemas/entities/work-constants.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import type { Reply } from "../../schemas/protocol/envelope.ts";
import type { MqttConnection } from "../../schemas/protocol/gateway.ts";
import {
  FLEET_ROOT,
  FLEET_SYNCED,
  type FleetKind,
  fleetCoverage,
  fleetTopic,
  goneTopic,
} from "../../schemas/protocol/topics.ts";
import { pagesOf } from "../../system/pages.ts";
import { deviceView } from "../model/device.ts";
import { hostView } from "../model/host.ts";
import { canSee, type Operator, visibleTo } from "../model/operator.ts";
import { UNFINISHED } from "../model/work.ts";
import { FOR_TASK_VIEW, taskView } from "../model/work-views.ts";
import { type ErrorHandler, toWire } from "../requests/error-handler.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Hold } from "../storage/audience.ts";
import type { Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import type { TaskServices } from "../tasks/index.ts";

const SNAPSHOT_PAGE = 500;

type Published = Entity & { tags: string[] };

interface Source {
  kind: FleetKind;
  page(ids: string[] | undefined, cursor: string | undefined, operator: Operator): Promise<Page<Published>>;
  view(doc: Published): unknown;
}

interface Subscriber {
  connection: MqttConnection;
  operator: Operator;
  /** The last revision sent of each entity. A snapshot's row can be older than a change that overtook it. */
  revisions: Record<FleetKind, Map<string, number>>;
  /** The same for entities that have left its view while a snapshot is being sent. */
  hidden: Map<string, number>;
  /** Filters whose snapshot has yet to be sent. */
  unsent: Set<string>;
  sending: boolean;
  /** On other servers' hosts and devices, from its first subscription to any. */
  following?: Hold | undefined;
}

/** Publishes the fleet topics: a snapshot for each new subscription, and then every stored change. */
export class FleetPublisher {
  readonly #sources: Source[] = [];
  readonly #subscribers = new Map<MqttConnection, Subscriber>();
  readonly #handleError: ErrorHandler;
  readonly #freshness: FreshnessGate;
  /** Each entity's latest change, held back while this server lags, since a subscriber's key may have been revoked. */
  readonly #withheld = new Map<string, { since: number; broadcast(): void }>();
  #followOthers: (() => Hold) | undefined;

  constructor({ hosts, devices, tasks }: TaskServices, freshness: FreshnessGate, handleError: ErrorHandler) {
    this.#freshness = freshness;
    this.#handleError = handleError;
    this.#publish("hosts", hosts, hostView);
    this.#publish("devices", devices, deviceView);
    this.#publish(
      "tasks",
      tasks.store,
      taskView,
      { is: ({ state }) => isFinal(state), unless: UNFINISHED },
      FOR_TASK_VIEW,
    );
  }

  /** A `finished` entity's last change is published, but snapshots include it only if it is subscribed to by id. */
  #publish<Doc extends Published>(
    kind: FleetKind,
    store: EntityStore<Doc>,
    view: (doc: Doc) => unknown,
    finished?: { is(doc: Doc): boolean; unless: object },
    projection?: object,
  ): void {
    this.#sources.push({
      kind,
      view,
      page(ids, cursor, operator) {
        const wanted: object = ids ? { _id: { $in: ids } } : (finished?.unless ?? {});
        return store.page([wanted, ...(visibleTo(operator) as object[])], { limit: SNAPSHOT_PAGE, cursor, projection });
      },
    });
    const broadcast = (doc: Doc): void => {
      let payload: string | undefined;
      const serialise = (): string => {
        payload ??= JSON.stringify(view(doc));
        return payload;
      };
      for (const subscriber of this.#subscribers.values()) {
        try {
          this.#send(subscriber, kind, doc, serialise);
        } catch (error) {
          this.#disconnect(subscriber, error);
        }
        if (finished?.is(doc) && !subscriber.sending) subscriber.revisions[kind].delete(doc._id);
      }
    };
    const hasSubscriber = (id: string): boolean => this.#anyWants(fleetTopic(kind, id));
    store.includeHistoryFor(hasSubscriber);
    const announce = (id: string, send: () => void): void => {
      // Whoever subscribes after this finds the change in a snapshot.
      if (!hasSubscriber(id)) return;
      if (this.#freshness.isFresh && this.#withheld.size === 0) send();
      else this.#withhold(id, send);
    };
    store.onChange((doc) => announce(doc._id, () => broadcast(doc)));
    if (finished) return;
    store.onRemove((id) =>
      announce(id, () => {
        for (const subscriber of this.#subscribers.values()) this.#hide(subscriber, kind, id, Infinity);
      }),
    );
  }

  subscribe(connection: MqttConnection, operator: Operator, filters: string[]): void {
    const wanted = filters.filter((filter) => filter.startsWith(FLEET_ROOT));
    if (wanted.length === 0) return;
    const subscriber: Subscriber = this.#subscribers.get(connection) ?? {
      connection,
      operator,
      revisions: { hosts: new Map(), devices: new Map(), tasks: new Map() },
      hidden: new Map(),
      unsent: new Set(),
      sending: false,
    };
    this.#subscribers.set(connection, subscriber);
    for (const filter of wanted) subscriber.unsent.add(filter);
    if (wanted.some((filter) => fleetCoverage(filter, "hosts") ?? fleetCoverage(filter, "devices")))
      subscriber.following ??= this.#followOthers?.();
    if (!subscriber.sending) void this.#catchUp(subscriber);
  }

  /** Sends every subscriber its snapshots again, after a gap in the change stream. */
  resend({ tasksMissed }: { tasksMissed: boolean }): void {
    for (const { connection, operator } of this.#subscribers.values()) {
      // No snapshot holds a task that began and ended in the gap. A lost connection tells a client to look for those.
      if (tasksMissed && connection.wants(fleetTopic("tasks", "*"))) connection.close("it may have missed tasks");
      else this.subscribe(connection, operator, [...connection.filters]);
    }
  }

  followOthersWith(hold: () => Hold): void {
    this.#followOthers = hold;
  }

  leave(connection: MqttConnection): void {
    this.#subscribers.get(connection)?.following?.release();
    this.#subscribers.delete(connection);
  }

  #anyWants(topic: string): boolean {
    for (const connection of this.#subscribers.keys()) if (connection.wants(topic)) return true;
    return false;
  }

  #withhold(id: string, broadcast: () => void): void {
    if (this.#withheld.size === 0) this.#freshness.whenFresh(() => this.#release());
    this.#withheld.delete(id);
    this.#withheld.set(id, { since: performance.now(), broadcast });
  }

  #release(): void {
    for (const [id, { since, broadcast }] of this.#withheld) {
      if (!this.#freshness.isFreshFor(since)) return void this.#freshness.whenFresh(() => this.#release(), since);
      this.#withheld.delete(id);
      broadcast();
    }
  }

  #send(subscriber: Subscriber, kind: FleetKind, doc: Published, serialise: () => string): void {
    const { connection, operator, revisions, hidden } = subscriber;
    const { _id: id, revision } = doc;
    const topic = fleetTopic(kind, id);
    if (!connection.wants(topic) || revision < (revisions[kind].get(id) ?? hidden.get(id) ?? 0)) return;
    if (!canSee(operator, doc)) return void this.#hide(subscriber, kind, id, revision);
    revisions[kind].set(id, revision);
    connection.send(topic, serialise());
  }

  /** Only a subscriber that was sent the entity is told, so nobody learns of another pool's. */
  #hide({ connection, revisions, hidden, sending }: Subscriber, kind: FleetKind, id: string, revision: number): void {
    if (sending) hidden.set(id, revision);
    if (revisions[kind].delete(id)) connection.send(goneTopic(kind, id), JSON.stringify({ id }));
  }

  /** Disconnects, so that partial data is never taken for complete. A bug is reported first, to stop the retries. */
  #disconnect({ connection }: Subscriber, error: unknown): void {
    const failure = this.#handleError(error);
    this.leave(connection);
    if (failure.code === "internal") {
      const reply: Reply = { request_id: null, ok: false, error: toWire(failure, "controller") };
      connection.send(`${connection.scope}reply`, JSON.stringify(reply));
    }
    // What was sent leaves at the end of this turn.
    setImmediate(() => connection.close(failure.message));
  }

  async #catchUp(subscriber: Subscriber): Promise<void> {
    subscriber.sending = true;
    try {
      while (subscriber.unsent.size > 0) {
        const filters = [...subscriber.unsent];
        subscriber.unsent.clear();
        if (subscriber.following) await subscriber.following.ready;
        for (const source of this.#sources) await this.#sendSnapshot(subscriber, source, filters);
      }
      subscriber.connection.send(FLEET_SYNCED, "{}");
    } catch (error) {
      this.#disconnect(subscriber, error);
    }
    subscriber.sending = false;
    subscriber.hidden.clear();
  }

  async #sendSnapshot(subscriber: Subscriber, source: Source, filters: string[]): Promise<void> {
    const coverage = filters.flatMap((filter) => fleetCoverage(filter, source.kind) ?? []);
    if (coverage.length === 0) return;
    const ids = coverage.every(({ id }) => id !== undefined) ? coverage.map(({ id }) => id as string) : undefined;
    const sent = subscriber.revisions[source.kind];
    // After a gap, a host or device that was sent before and is in no page has gone. Snapshots omit ended tasks anyway.
    const unseen = new Map(source.kind === "tasks" ? [] : [...sent].filter(([id]) => !ids || ids.includes(id)));
    for await (const page of pagesOf((cursor) => source.page(ids, cursor, subscriber.operator))) {
      if (!this.#freshness.isFresh) await new Promise<void>((resolve) => this.#freshness.whenFresh(resolve));
      for (const doc of page) {
        unseen.delete(doc._id);
        this.#send(subscriber, source.kind, doc, () => JSON.stringify(source.view(doc)));
        await subscriber.connection.drained();
      }
      if (subscriber.connection.closed) return;
    }
    for (const [id, revision] of unseen)
      if (sent.get(id) === revision) this.#hide(subscriber, source.kind, id, revision);
  }
}
