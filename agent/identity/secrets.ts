import { createHash, randomBytes } from "node:crypto";
import type { Connection } from "../../client/transport/connection.ts";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import type { IdentityStore } from "./store.ts";

export const newSecret = (): string => randomBytes(32).toString("base64url");
export const tokenDigest = (token: string): string => createHash("sha256").update(token).digest("hex");

function isWrongSecret(error: unknown): boolean {
  if (error instanceof ConnectionRefused) return error.reason === "bad_credential";
  return error instanceof MusterError && error.code === "credential_mismatch";
}

/** Authenticates with the secret. If a rotation was interrupted and the server has the next one, switches to it. */
export async function withSecret<T>(store: IdentityStore, present: (secret: string) => Promise<T>): Promise<T> {
  const { secret, next_secret: next } = store.current;
  try {
    return await present(secret);
  } catch (error) {
    if (!next || !isWrongSecret(error)) throw error;
    const result = await present(next);
    await store.remember({ secret: next, next_secret: undefined });
    return result;
  }
}

/** Starts a rotation, or finishes one that was cut short. At every step, the disk holds the secret that works. */
export async function rotateSecret(store: IdentityStore, connection: Connection<"host">): Promise<void> {
  await store.settled();
  const next = store.current.next_secret ?? newSecret();
  await store.save({ next_secret: next });
  await connection.request("rotate", { secret: next });
  await store.remember({ secret: next, next_secret: undefined });
}
