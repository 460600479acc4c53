import type { Document } from "mongodb";
import type { Role } from "../../schemas/entities/access.ts";
import { MusterError } from "../../schemas/errors.ts";

/** A controller whose key has been verified. */
export interface Operator {
  keyId: string;
  role: Role;
  /** The only pools that it sees and uses, if it is confined. */
  pools: string[] | undefined;
  /** Whether the runners of its pools may read its tasks' logs and outputs. */
  sharesLogs?: boolean | undefined;
  maxPriority: number;
  /** The percentage of the queue that its unfinished work can take. */
  queueShare: number;
  /** The key's id, or that of the dashboard session which acts as the key. */
  credentialId: string;
  address: string;
}

export type Viewer = Pick<Operator, "pools">;

/** Whether a host, device or task is in the operator's pools. */
export function canSee({ pools }: Viewer, { tags }: { tags: string[] }): boolean {
  return !pools || pools.some((pool) => tags.includes(`pool=${pool}`));
}

/** `canSee`, as conditions for a query. */
export function visibleTo({ pools }: Viewer): Document[] {
  return pools ? [{ tags: { $in: pools.map((pool) => `pool=${pool}`) } }] : [];
}

/** Whether the operator may cancel the task, and read its parameters, output, log and files. */
export function owns({ keyId, role }: Operator, { submitter }: { submitter: string }): boolean {
  return role === "admin" || keyId === submitter;
}

/** Whether the operator may read the task's log, consoles and outputs, though perhaps not its parameters and inputs. */
export function mayReadLogs(
  operator: Operator,
  task: { submitter: string; tags: string[]; share_logs?: true },
): boolean {
  return owns(operator, task) || (task.share_logs === true && operator.role === "runner" && canSee(operator, task));
}

export function requireLogReader(operator: Operator, task: Parameters<typeof mayReadLogs>[1] & { _id: string }): void {
  if (mayReadLogs(operator, task)) return;
  throw new MusterError(
    "forbidden",
    `Only its submitter, ${task.submitter}, or an admin can read the log and outputs of ${task._id}. ` +
      "A key from `muster keys create --share-logs` lets the runners of its pools read them.",
  );
}

export function requireOwner(operator: Operator, task: { _id: string; submitter: string }): void {
  if (owns(operator, task)) return;
  throw new MusterError(
    "forbidden",
    `Only its submitter, ${task.submitter}, or an admin can do this with ${task._id}.`,
  );
}
