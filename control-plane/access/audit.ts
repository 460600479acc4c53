import type { Collection, Document } from "mongodb";
import type { AuditEntry } from "../../schemas/entities/access.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { Page } from "../../schemas/operations/paging.ts";
import type { Operator } from "../model/operator.ts";
import type { WorkRecord, WorkStore } from "../model/work.ts";
import { FOR_TASK_VIEW } from "../model/work-views.ts";
import type { Database } from "../storage/database.ts";
import { newOrderedId } from "../storage/ids.ts";
import { reportUnlessOutage } from "../storage/outages.ts";
import { findPage, type PageRequest } from "../storage/queries.ts";

const TARGET_FIELDS = ["task_id", "device_id", "host_id", "token_id", "key_id"];

interface AuditRecord {
  _id: string;
  at: Date;
  by: string;
  address: string;
  operation: string;
  target?: string;
  /** JSON text. */
  details: string;
  outcome: string;
}

/** Further conditions on each of the two sources of entries. */
export type AuditConditions = Record<"actions" | "submissions", Document[]>;

function targetIn(fields: Document): string | undefined {
  return TARGET_FIELDS.map((field) => fields[field]).find(Boolean);
}

export function onlyTargets(request: Document): Document {
  return Object.fromEntries(TARGET_FIELDS.map((field) => [field, request[field]]));
}

/** A request without its target. Imported tokens, the only secrets that a controller sends, become a count. */
function detailsOf(request: Document): string {
  const fields = Object.entries(request).filter(([field]) => !TARGET_FIELDS.includes(field));
  return JSON.stringify(
    Object.fromEntries(fields.map(([field, value]) => [field, field === "tokens" ? value.length : value])),
  );
}

function actionEntry({ _id, at, target, details, ...rest }: AuditRecord): AuditEntry {
  return { audit_id: _id, at: at.toISOString(), ...rest, target: target ?? null, details: JSON.parse(details) };
}

function submissionEntry({ _id, created_at, submitter, action, selector, device_id }: WorkRecord): AuditEntry {
  return {
    audit_id: `a${_id.slice(1)}`,
    at: created_at.toISOString(),
    by: submitter,
    address: null,
    operation: "tasks/submit",
    target: _id,
    details: { action, selector, device_id },
    outcome: "ok",
  };
}

/** The audit log. Only actions by keys are recorded and nothing is removed, so no host can push an entry out. */
export class Audit {
  readonly #database: Database;
  readonly #collection: Collection<AuditRecord>;
  readonly #tasks: WorkStore;

  static async open(database: Database, tasks: WorkStore): Promise<Audit> {
    const indexes = [{ key: { target: 1, _id: 1 } }, { key: { by: 1, _id: 1 } }] as const;
    return new Audit(database, await database.collection<AuditRecord>("audit", [...indexes]), tasks);
  }

  private constructor(database: Database, collection: Collection<AuditRecord>, tasks: WorkStore) {
    this.#database = database;
    this.#collection = collection;
    this.#tasks = tasks;
  }

  /** The entry is stored before the action runs, so no crash can leave an action that has none. */
  async record(
    operation: string,
    request: Document,
    { keyId, address }: Operator,
    act: () => unknown,
  ): Promise<unknown> {
    const _id = newOrderedId("a");
    const target = targetIn(request);
    const entry = { _id, at: new Date(), by: keyId, address, operation, target, details: detailsOf(request) };
    await this.#database.insert(this.#collection, { ...entry, outcome: "unknown" } satisfies AuditRecord);
    // The caller must get the action's own result, such as a new token, even if the outcome cannot be noted.
    const conclude = (fields: Partial<AuditRecord>): Promise<unknown> =>
      this.#database.update(this.#collection, _id, { $set: fields }).catch(reportUnlessOutage);
    try {
      const result = (await act()) as Document;
      await conclude({ outcome: "ok", target: target ?? targetIn(result.key ?? result) });
      return result;
    } catch (error) {
      if (error instanceof MusterError) await conclude({ outcome: error.code });
      throw error;
    }
  }

  /** The first and the last `limit` actions that succeeded on a target before a time, oldest first. */
  async actionsOn(target: string, before: Date, limit: number): Promise<{ first: AuditEntry[]; last: AuditEntry[] }> {
    const read = (direction: 1 | -1): Promise<AuditEntry[]> =>
      this.#collection
        .find({ target, outcome: "ok", at: { $lt: before } }, { sort: { _id: direction }, limit })
        .map(actionEntry)
        .toArray();
    const first = await read(1);
    return { first, last: first.length < limit ? first : (await read(-1)).reverse() };
  }

  /** Submissions are read from the tasks, which saves the busiest operation a write. Both ids sort by time. */
  async list(
    { by, target, limit, cursor }: ValidRequest<"controller", "audit/list">,
    wanted: AuditConditions = { actions: [], submissions: [] },
  ): Promise<Page<AuditEntry>> {
    const paging = (conditions: Document[], among: Document): PageRequest => ({
      limit,
      newestFirst: true,
      ...(conditions.length > 0 && {
        reach: { count: limits.searchReach, among: [among] },
        maxTimeMS: limits.searchMs,
      }),
    });
    const [ofActions, ofTasks] = [
      { by, target },
      { submitter: by, _id: target },
    ];
    const [actions, submissions] = await Promise.all([
      findPage(this.#collection, [ofActions, ...wanted.actions], { ...paging(wanted.actions, ofActions), cursor }),
      this.#tasks.page([ofTasks, ...wanted.submissions], {
        ...paging(wanted.submissions, ofTasks),
        projection: FOR_TASK_VIEW,
        cursor: cursor && `t${cursor.slice(1)}`,
      }),
    ]);
    // What is older than the end of either page has gaps.
    const end = [actions.cursor ?? "", submissions.cursor ? `a${submissions.cursor.slice(1)}` : ""].sort()[1] as string;
    const entries = [...actions.items.map(actionEntry), ...submissions.items.map(submissionEntry)]
      .filter(({ audit_id }) => audit_id >= end)
      .sort((one, other) => (one.audit_id < other.audit_id ? 1 : -1));
    const items = entries.slice(0, limit);
    return { items, cursor: entries.length > limit ? (items.at(-1) as AuditEntry).audit_id : end || null };
  }
}
