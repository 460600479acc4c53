import type { Collection, Document } from "mongodb";
import type { Token } from "../../schemas/entities/fleet.ts";
import type { Labels } from "../../schemas/fields.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { HostRecord } from "../model/host.ts";
import type { Database } from "../storage/database.ts";
import { digestOf, newId } from "../storage/ids.ts";
import { lookupOne } from "../storage/queries.ts";

export interface TokenRecord {
  _id: string;
  digest: string;
  labels: Labels;
  recovers?: string;
  created_at: Date;
  created_by: string;
  expires_at: Date;
}

export type TokenTerms = ValidRequest<"controller", "tokens/create">;

export type ConfiguredTokens = { token: string; labels?: Labels | undefined }[];

export type TokenUse = { state: "used"; by: string } | { state: "unused" | "expired" | "cancelled" };

/** The marker that spends a cancelled token, for the hosts' collection. */
export function cancellationOf(tokenId: string, by: string): Document & { _id: string } {
  return { _id: tokenId, tokens: [tokenId], cancelled_at: new Date(), cancelled_by: by };
}

/**
 * One-time tokens. A token's record never changes: it is spent when its id enters the `tokens` list of a document in
 * the hosts' collection, which has a unique index. That write is the same one that makes or recovers the host.
 */
export class Tokens {
  readonly collection: Collection<TokenRecord>;
  readonly #database: Database;
  readonly #hosts: Collection<HostRecord>;
  readonly #findByDigest: (digest: string) => Promise<TokenRecord | undefined>;
  readonly #findSpender: (tokenId: string) => Promise<{ _id: string } | undefined>;

  static async open(database: Database, hosts: Collection<HostRecord>): Promise<Tokens> {
    const indexes = [{ key: { digest: 1 }, unique: true }];
    return new Tokens(database, await database.collection<TokenRecord>("tokens", indexes), hosts);
  }

  private constructor(database: Database, collection: Collection<TokenRecord>, hosts: Collection<HostRecord>) {
    this.#database = database;
    this.collection = collection;
    this.#hosts = hosts;
    this.#findByDigest = lookupOne(collection, "digest");
    this.#findSpender = lookupOne(hosts, "tokens");
  }

  /** Stores a token's digest and terms. Undefined if that token is already known. */
  async add(secret: string, terms: TokenTerms, createdBy: string): Promise<TokenRecord | undefined> {
    const now = new Date();
    const token: TokenRecord = {
      _id: newId("tk"),
      digest: digestOf(secret),
      labels: terms.labels ?? {},
      recovers: terms.recovers,
      created_at: now,
      created_by: createdBy,
      expires_at: new Date(now.getTime() + terms.ttl_seconds * 1000),
    };
    return (await this.#database.insert(this.collection, token)) === "written" ? token : undefined;
  }

  /** Returns how many were new. */
  async addAll(configured: ConfiguredTokens, ttlSeconds: number, createdBy: string): Promise<number> {
    const outcomes = await Promise.all(
      configured.map(({ token, labels }) => this.add(token, { ttl_seconds: ttlSeconds, labels }, createdBy)),
    );
    return outcomes.filter(Boolean).length;
  }

  findBySecret(secret: string): Promise<TokenRecord | undefined> {
    return this.#findByDigest(digestOf(secret));
  }

  /** Spends the token on a marker document among the hosts, so that their unique index decides a race with a join. */
  async cancel({ _id }: TokenRecord, by: string): Promise<void> {
    await this.#database.insert(this.#hosts, cancellationOf(_id, by));
  }

  async useOf(token: TokenRecord): Promise<TokenUse> {
    const spender = await this.#findSpender(token._id);
    if (!spender) return { state: token.expires_at > new Date() ? "unused" : "expired" };
    return spender._id === token._id ? { state: "cancelled" } : { state: "used", by: spender._id };
  }

  async view(token: TokenRecord): Promise<Token> {
    const use = await this.useOf(token);
    return {
      token_id: token._id,
      state: use.state,
      labels: token.labels,
      recovers: token.recovers ?? null,
      used_by: use.state === "used" ? use.by : null,
      created_at: token.created_at.toISOString(),
      created_by: token.created_by,
      expires_at: token.expires_at.toISOString(),
    };
  }
}
