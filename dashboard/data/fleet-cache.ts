import { effect, signal, untracked } from "@preact/signals";
import type { Device, Host } from "../../schemas/entities/fleet.ts";
import { type FleetKind, fleetTopic } from "../../schemas/protocol/topics.ts";
import { session } from "./api.ts";
import { follow } from "./feed.ts";

const BATCH_MS = 200;

export type HostRow = Pick<
  Host,
  "name" | "labels" | "state" | "online" | "last_seen_at" | "address" | "conflict" | "problems"
>;
export type DeviceRow = Pick<Device, "name" | "labels" | "state" | "online" | "host_id" | "fault"> & { driver: string };

export type Indexed<Row> = Row & {
  id: string;
  /** Rows sort by this. */
  order: string;
  /** What a search looks in, in lower case. */
  text: string;
  /** The number of the connection that last reported it. */
  connection: number;
};

interface Shape<Entity, Row> {
  /** Keeps only what a list shows: no history, no metadata. */
  slim(entity: Entity): Row & { id: string };
  /** The names that a row sorts by, and the other words that find it. */
  words(row: Row): { names: string[]; others: string[] };
}

/** Makes plain comparison put rack-9 before rack-10, which is far quicker than a collator. */
function sortable(name: string): string {
  return name.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(10, "0"));
}

/** Every host or every device, kept current from the moment that a page first asks. Changes show in batches. */
export class FleetTable<Entity, Row extends { labels: Record<string, string> }> {
  /** Sorted. */
  readonly rows = signal<Indexed<Row>[]>([]);
  /** This connection's snapshot is complete. */
  readonly synced = signal(false);
  readonly #kind: FleetKind;
  readonly #shape: Shape<Entity, Row>;
  readonly #byId = new Map<string, Indexed<Row>>();
  #sorted: Indexed<Row>[] = [];
  #needsSort = false;
  #connection = 0;
  #counted = 0;
  #batch: ReturnType<typeof setTimeout> | undefined;
  #unfollow: (() => void) | undefined;

  constructor(kind: FleetKind, shape: Shape<Entity, Row>) {
    this.#kind = kind;
    this.#shape = shape;
  }

  get(id: string): Indexed<Row> | undefined {
    return this.#byId.get(id);
  }

  start(): void {
    this.#unfollow ??= follow<Entity>([fleetTopic(this.#kind, "+")], {
      opened: () => {
        this.#connection++;
        this.synced.value = false;
      },
      entity: (entity) => this.#put(this.#shape.slim(entity)),
      synced: () => {
        this.#keepOnly((row) => row.connection === this.#connection);
        this.synced.value = true;
      },
    });
  }

  /** No topic reports what is deleted or leaves a key's pools, so a lower count fetches a new snapshot. */
  noteCount(count: number): void {
    if (count < this.#counted && this.#unfollow) {
      this.#unfollow();
      this.#unfollow = undefined;
      this.start();
    }
    this.#counted = count;
  }

  reset(): void {
    this.#unfollow?.();
    this.#unfollow = undefined;
    this.#keepOnly(() => false);
    this.synced.value = false;
  }

  /** For when the words of rows have changed, though the rows have not. */
  reindex(): void {
    for (const row of this.#sorted) this.#index(row);
    this.#publish();
  }

  #put(fields: Row & { id: string }): void {
    const known = this.#byId.get(fields.id);
    const row = Object.assign(known ?? { order: "", text: "" }, fields, { connection: this.#connection });
    if (!known) {
      this.#byId.set(row.id, row);
      this.#sorted.push(row);
    }
    this.#index(row);
    this.#batch ??= setTimeout(() => this.#publish(), BATCH_MS);
  }

  #index(row: Indexed<Row>): void {
    const { names, others } = this.#shape.words(row);
    const order = [...names.map(sortable), row.id].join("\0");
    const labels = Object.entries(row.labels).map(([key, value]) => `${key}=${value}`);
    this.#needsSort ||= order !== row.order;
    row.order = order;
    row.text = [row.id, names.join("/"), ...others, ...labels].join(" ").toLowerCase();
  }

  #keepOnly(wanted: (row: Indexed<Row>) => boolean): void {
    for (const row of this.#sorted) if (!wanted(row)) this.#byId.delete(row.id);
    this.#sorted = this.#sorted.filter(wanted);
    this.#publish();
  }

  #publish(): void {
    clearTimeout(this.#batch);
    this.#batch = undefined;
    if (this.#needsSort) this.#sorted.sort((one, other) => (one.order < other.order ? -1 : 1));
    this.#needsSort = false;
    this.rows.value = [...this.#sorted];
  }
}

export const hostTable = new FleetTable<Host, HostRow>("hosts", {
  slim: ({ host_id: id, name, labels, state, online, last_seen_at, address, conflict, problems }) => {
    return { id, name, labels, state, online, last_seen_at, address, conflict, problems };
  },
  words: ({ name, address }) => ({ names: [name], others: [address] }),
});

export const deviceTable = new FleetTable<Device, DeviceRow>("devices", {
  slim: ({ device_id: id, name, labels, state, online, host_id, fault, driver }) => {
    return { id, name, labels, state, online, host_id, fault, driver: driver.type };
  },
  words: ({ name, host_id, driver }) => ({ names: [hostTable.get(host_id)?.name ?? host_id, name], others: [driver] }),
});

// Devices sort by their hosts' names, which may arrive after them.
effect(() => {
  if (hostTable.synced.value) untracked(() => deviceTable.reindex());
});

// What one key could see must not be shown to the next.
session.subscribe(() => {
  hostTable.reset();
  deviceTable.reset();
});
