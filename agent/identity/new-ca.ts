import { fingerprintOf } from "../../client/transport/pinning.ts";
import type { IdentityStore } from "./store.ts";

const FORMER_KEPT = 100;

/**
 * Trusts this CA in place of the pinned one, once that is on disk. Returns whether it did: a CA that the host has left
 * behind is never taken back, though a server that lags may offer it.
 */
export async function adoptCa(store: IdentityStore, ca: string): Promise<boolean> {
  const fingerprint = fingerprintOf(ca);
  const { fingerprint: pinned, former_fingerprints = [] } = store.current.server;
  const former = [...former_fingerprints, pinned];
  if (!fingerprint || former.includes(fingerprint)) return false;
  const change = { ca, fingerprint, former_fingerprints: former.slice(-FORMER_KEPT) };
  await store.save(({ server }) => ({ server: { ...server, ...change } }));
  return true;
}
