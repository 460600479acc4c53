import type { Operator } from "../model/operator.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { Keys } from "./keys.ts";

const CHECK_EVERY_MS = 5000;
const WARNING_MS = 7 * 86_400_000;

/** The live keys that expire within a week, soonest first. An admin learns of all, and any other key of itself. */
export async function expiringKeys(
  { collection }: Keys,
  { keyId, role }: Pick<Operator, "keyId" | "role">,
): Promise<{ id: string; name: string; detail: string }[]> {
  const soon = { $gt: new Date(), $lt: new Date(Date.now() + WARNING_MS) };
  const filter = { expires_at: soon, revoked_at: { $exists: false }, ...(role !== "admin" && { _id: keyId }) };
  const advice = role === "admin" ? "Make another with `muster keys create`." : "Ask an admin for another.";
  const found = await collection.find(filter, { sort: { expires_at: 1 } }).toArray();
  return found.map(({ _id, name, expires_at }) => ({
    id: _id,
    name,
    detail: `It expires at ${expires_at?.toISOString()}. ${advice}`,
  }));
}

/**
 * Ends the reservations of keys that have expired, and returns the way to stop. Every server does it, and each step can
 * be repeated. Connections do not wait for this: each has a timer of its own.
 */
export function enforceKeyExpiry(
  keys: Keys,
  endReservations: (keyId: string) => Promise<void>,
  handleError: ErrorHandler,
): () => void {
  let stopped = false;
  let timer = setTimeout(run, CHECK_EVERY_MS).unref();
  async function endExpired(): Promise<void> {
    const due = keys.collection.find({ expiry_handled: { $exists: false }, expires_at: { $lte: new Date() } });
    for (const { _id, expires_at } of await due.toArray()) {
      // Stored as a revocation, so that a server whose clock is behind ends it too.
      await keys.revoke(_id, expires_at);
      await endReservations(_id);
      await keys.collection.updateOne({ _id }, { $set: { expiry_handled: true } });
    }
  }
  async function run(): Promise<void> {
    await endExpired().catch((error: unknown) => stopped || handleError(error));
    if (!stopped) timer = setTimeout(run, CHECK_EVERY_MS).unref();
  }
  return () => {
    stopped = true;
    clearTimeout(timer);
  };
}
