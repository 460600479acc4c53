import { isFinal } from "../../schemas/entities/task.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import type { Reply } from "../../schemas/protocol/envelope.ts";
import type { Peer } from "../../schemas/protocol/gateway.ts";
import { FLEET_ROOT, FLEET_SYNCED, type FleetKind, fleetCoverage, fleetTopic } from "../../schemas/protocol/topics.ts";
import { pagesOf } from "../../system/pages.ts";
import { deviceView } from "../model/device.ts";
import { hostView } from "../model/host.ts";
import { inView, type Operator, sees } from "../model/operator.ts";
import { UNFINISHED } from "../model/work.ts";
import { taskView } from "../model/work-views.ts";
import { type Explain, toWire } from "../requests/failures.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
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

interface Follower {
  peer: Peer;
  operator: Operator;
  /** The last revision sent of each entity. A snapshot's row can be older than a change that overtook it. */
  revisions: Map<string, number>;
  /** Filters whose snapshot has yet to be sent. */
  unsent: Set<string>;
  sending: boolean;
}

/** The fleet topics: each stored change, and for a new subscription first what exists. */
export class FleetPublisher {
  readonly #sources: Source[] = [];
  readonly #followers = new Map<Peer, Follower>();
  readonly #explain: Explain;
  readonly #gate: FreshnessGate;
  /** The latest change of each entity that came while the gate was shut. A follower's key may be revoked by now. */
  readonly #withheld = new Map<string, { since: number; announce(): void }>();

  constructor({ hosts, devices, tasks }: TaskServices, gate: FreshnessGate, explain: Explain) {
    this.#gate = gate;
    this.#explain = explain;
    this.#publish("hosts", hosts, hostView);
    this.#publish("devices", devices, deviceView);
    this.#publish("tasks", tasks.store, taskView, { is: ({ state }) => isFinal(state), unless: UNFINISHED });
  }

  /** `finished` is for entities that leave the fleet: their last change is published, and a snapshot holds them only by id. */
  #publish<Doc extends Published>(
    kind: FleetKind,
    store: EntityStore<Doc>,
    view: (doc: Doc) => unknown,
    finished?: { is(doc: Doc): boolean; unless: object },
  ): void {
    this.#sources.push({
      kind,
      view,
      page(ids, cursor, operator) {
        const wanted: object = ids ? { _id: { $in: ids } } : (finished?.unless ?? {});
        return store.page([wanted, ...(inView(operator) as object[])], { limit: SNAPSHOT_PAGE, cursor });
      },
    });
    const announce = (doc: Doc): void => {
      let payload: string | undefined;
      const serialise = (): string => {
        payload ??= JSON.stringify(view(doc));
        return payload;
      };
      for (const follower of this.#followers.values()) {
        try {
          this.#send(follower, kind, doc, serialise);
        } catch (error) {
          this.#dismiss(follower, error);
        }
        if (finished?.is(doc) && !follower.sending) follower.revisions.delete(doc._id);
      }
    };
    const followed = (id: string): boolean => this.#anyWants(fleetTopic(kind, id));
    store.announceWhole(followed);
    store.onChange((doc) => {
      // Whoever subscribes after this finds the change in a snapshot.
      if (!followed(doc._id)) return;
      if (this.#gate.open && this.#withheld.size === 0) announce(doc);
      else this.#withhold(doc._id, () => announce(doc));
    });
  }

  subscribe(peer: Peer, operator: Operator, filters: string[]): void {
    const wanted = filters.filter((filter) => filter.startsWith(FLEET_ROOT));
    if (wanted.length === 0) return;
    const follower = this.#followers.get(peer) ?? {
      peer,
      operator,
      revisions: new Map(),
      unsent: new Set(),
      sending: false,
    };
    this.#followers.set(peer, follower);
    for (const filter of wanted) follower.unsent.add(filter);
    if (!follower.sending) void this.#catchUp(follower);
  }

  /** Sends every subscriber its snapshots again, after a gap in what this server has heard. */
  resend(): void {
    for (const { peer, operator } of this.#followers.values()) {
      // No snapshot holds a task that began and ended in the gap. A lost connection tells a client to look for those.
      if (peer.wants(fleetTopic("tasks", "*"))) peer.close("it may have missed tasks");
      else this.subscribe(peer, operator, [...peer.filters]);
    }
  }

  leave(peer: Peer): void {
    this.#followers.delete(peer);
  }

  #anyWants(topic: string): boolean {
    for (const peer of this.#followers.keys()) if (peer.wants(topic)) return true;
    return false;
  }

  #withhold(id: string, announce: () => void): void {
    if (this.#withheld.size === 0) this.#gate.whenOpen(() => this.#release());
    this.#withheld.delete(id);
    this.#withheld.set(id, { since: performance.now(), announce });
  }

  #release(): void {
    for (const [id, { since, announce }] of this.#withheld) {
      if (!this.#gate.openTo(since)) return void this.#gate.whenOpen(() => this.#release(), since);
      this.#withheld.delete(id);
      announce();
    }
  }

  #send({ peer, operator, revisions }: Follower, kind: FleetKind, doc: Published, serialise: () => string): void {
    const topic = fleetTopic(kind, doc._id);
    if (!peer.wants(topic) || !sees(operator, doc) || doc.revision < (revisions.get(doc._id) ?? 0)) return;
    revisions.set(doc._id, doc.revision);
    peer.send(topic, serialise());
  }

  /** A subscriber must never take part of the fleet for the whole. It hears of a bug, so that it does not keep trying. */
  #dismiss({ peer }: Follower, error: unknown): void {
    const failure = this.#explain(error);
    this.leave(peer);
    if (failure.code === "internal") {
      const reply: Reply = { request_id: null, ok: false, error: toWire(failure, "controller") };
      peer.send(`${peer.scope}reply`, JSON.stringify(reply));
    }
    // What was sent leaves at the end of this turn.
    setImmediate(() => peer.close(failure.message));
  }

  async #catchUp(follower: Follower): Promise<void> {
    follower.sending = true;
    try {
      while (follower.unsent.size > 0) {
        const filters = [...follower.unsent];
        follower.unsent.clear();
        for (const source of this.#sources) await this.#sendSnapshot(follower, source, filters);
      }
      follower.peer.send(FLEET_SYNCED, "{}");
    } catch (error) {
      this.#dismiss(follower, error);
    }
    follower.sending = false;
  }

  async #sendSnapshot(follower: Follower, source: Source, filters: string[]): Promise<void> {
    const coverage = filters.flatMap((filter) => fleetCoverage(filter, source.kind) ?? []);
    if (coverage.length === 0) return;
    const ids = coverage.every(({ id }) => id !== undefined) ? coverage.map(({ id }) => id as string) : undefined;
    for await (const page of pagesOf((cursor) => source.page(ids, cursor, follower.operator))) {
      if (!this.#gate.open) await new Promise<void>((resolve) => this.#gate.whenOpen(resolve));
      for (const doc of page) {
        this.#send(follower, source.kind, doc, () => JSON.stringify(source.view(doc)));
        await follower.peer.drained();
      }
      if (follower.peer.closed) return;
    }
  }
}
