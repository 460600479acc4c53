import type { Collection, Document } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Keys } from "../access/keys.ts";
import type { Tokens } from "../access/tokens.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import type { TaskServices } from "../tasks/index.ts";
import { containing, IN_TIME, type Pattern } from "./words.ts";

export interface SearchServices extends TaskServices {
  keys: Keys;
  tokens: Tokens;
}

type Kind = "host" | "device" | "key" | "task";

interface Source {
  prefix: string;
  collection: Collection<{ _id: string }>;
  field: string;
  conditions: Document[];
}

function source(prefix: string, { collection }: { collection: unknown }, conditions: Document[]): Source {
  return { prefix, collection: collection as Source["collection"], field: "name", conditions };
}

/** Goes between ids and names for one request, within what its key can see. */
export class Names {
  readonly #sources: Record<Kind, Source>;
  readonly #tokens: Tokens;
  #idsLeft: number = limits.searchNames;

  constructor({ hosts, devices, tasks, keys, tokens }: SearchServices, viewer: Viewer) {
    this.#tokens = tokens;
    const visible = visibleTo(viewer);
    this.#sources = {
      // Until a host is admitted, its name is only its own claim.
      host: source("h_", hosts, [{ admitted_at: { $exists: true } }, ...visible]),
      device: source("d_", devices, visible),
      key: source("k_", keys, []),
      task: { ...source("t_", tasks.store, visible), field: "action" },
    };
  }

  /** A task goes by its action, and a token by what became of it. What has no name is left out. */
  async of(mentioned: unknown[]): Promise<Record<string, string>> {
    const ids = [...new Set(mentioned)].filter((id) => typeof id === "string");
    // With no prototype V8 makes it a hash table at once, and not a new class for each id.
    const names: Record<string, string> = Object.create(null);
    await Promise.all(
      Object.values(this.#sources).map(async ({ prefix, collection, field, conditions }) => {
        const $in = ids.filter((id) => id.startsWith(prefix));
        if ($in.length === 0) return;
        const options = { projection: { [field]: 1 }, batchSize: $in.length + 1 };
        const named = collection.find<Document>({ $and: [{ _id: { $in } }, ...conditions] }, options);
        for (const doc of await named.toArray()) names[doc._id] = doc[field];
      }),
    );
    for (const [id, name] of await this.#ofTokens(ids.filter((id) => id.startsWith("tk_")))) names[id] = name;
    return names;
  }

  async #ofTokens($in: string[]): Promise<[string, string][]> {
    if ($in.length === 0) return [];
    const records = await this.#tokens.collection.find({ _id: { $in } }).toArray();
    const tokens = await Promise.all(records.map((record) => this.#tokens.view(record)));
    const hosts = await this.of(tokens.map(({ used_by }) => used_by));
    return tokens.map(({ token_id, state, used_by }) => [
      token_id,
      used_by && hosts[used_by] ? `token of ${hosts[used_by]}` : `${state} token`,
    ]);
  }

  /** The ids of the tokens that these hosts have spent. */
  async tokensOf(word: string, hostIds: string[]): Promise<string[]> {
    const { collection } = this.#sources.host;
    return this.counted("token", word, await collection.distinct("tokens", { _id: { $in: hostIds } }, IN_TIME));
  }

  /** The ids of those whose names contain the word. */
  async find(kind: Exclude<Kind, "task">, word: string, name: Pattern = containing(word)): Promise<string[]> {
    const { collection, conditions } = this.#sources[kind];
    const most = limits.searchNames + 1;
    const options = { projection: { _id: 1 }, limit: most, batchSize: most, ...IN_TIME };
    const found = collection.find({ $and: [{ name }, ...conditions] }, options);
    return this.counted(kind, word, await found.map(({ _id }) => _id).toArray());
  }

  async findAll(word: string): Promise<Record<"hosts" | "devices" | "keys", string[]>> {
    const [hosts, devices, keys] = await Promise.all([
      this.find("host", word),
      this.find("device", word),
      this.find("key", word),
    ]);
    return { hosts, devices, keys };
  }

  /** Keeps the lists that go into one query within what a query can hold. */
  counted(noun: string, word: string, list: string[]): string[] {
    this.#idsLeft -= list.length;
    if (this.#idsLeft >= 0) return list;
    throw new MusterError("invalid_request", `"${word}" fits too many ${noun}s to search by. Be more specific.`);
  }
}
