import { setTimeout as sleep } from "node:timers/promises";
import type { Concern } from "../../schemas/entities/monitoring.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { CaStatus } from "../../schemas/operations/ca.ts";
import type { Operator } from "../model/operator.ts";
import { concernOf } from "../monitoring/concerns.ts";
import type { Handlers } from "../requests/routes.ts";
import type { Authorities, RotationRecord } from "./authorities.ts";
import type { CaHolders } from "./holders.ts";

/** A reply waits this long for the other servers to follow, so that the caller's next request may go to any. */
const FOLLOW_MS = 3000;
const POLL_MS = 100;
const HOSTS_NAMED = 5;

interface Parts {
  authorities: Authorities;
  holders: CaHolders;
  /** Each running server's address, and the fingerprints in its data folder. */
  serverCas(): { url: string; saved: string[] }[];
}

/** For `muster status`: until the old CA is retired, its key still works on whatever has not moved. */
export async function rotationConcern({ rotating, oldest }: Authorities): Promise<Concern> {
  const old = { id: oldest.fingerprint.slice(0, 16), name: "the old CA", detail: "See `muster ca status`." };
  const type = { concern: "ca_rotation", kind: "certificate", severity: "notice" } as const;
  return concernOf({ ...type, text: "replaced, but not yet retired" }, rotating ? [old] : []);
}

/** What operators can do with the fleet's CA. */
export function caOperations({ authorities, holders, serverCas }: Parts) {
  function status(): CaStatus {
    const { newest, rotation } = authorities;
    const behind = rotation ? serverCas().filter(({ saved }) => !saved.includes(newest.fingerprint)) : [];
    return {
      fingerprint: newest.fingerprint,
      rotation: rotation
        ? {
            old_fingerprint: rotation._id,
            started_at: rotation.started_at.toISOString(),
            retired_at: rotation.retired_at?.toISOString() ?? null,
          }
        : null,
      servers_behind: behind.map(({ url }) => url),
    };
  }

  async function statusOnceFollowed(): Promise<CaStatus> {
    const inForce = authorities.inForce.map(({ fingerprint }) => fingerprint).join();
    const followed = (): boolean => serverCas().every(({ saved }) => saved.join() === inForce);
    for (let waited = 0; waited < FOLLOW_MS && !followed(); waited += POLL_MS) await sleep(POLL_MS);
    return status();
  }

  async function refuseWhileNeeded(rotation: RotationRecord): Promise<void> {
    const { servers_behind } = status();
    const { items, cursor } = await holders.dependents(rotation, { kind: "hosts", limit: HOSTS_NAMED });
    const lacking = [...servers_behind.map((url) => `the server at ${url}`), ...items.map(({ id }) => id)];
    if (lacking.length === 0) return;
    throw new MusterError(
      "conflict",
      `These lack the new CA, and would be cut off: ${lacking.join(", ")}${cursor ? " and more" : ""}. ` +
        "`muster ca status` says why. Wait for them, revoke the hosts that are gone for good, or add --force.",
    );
  }

  return {
    "ca/rotate": async () => {
      await authorities.refresh();
      const started = await authorities.rotate();
      await authorities.refresh();
      return { ...(await statusOnceFollowed()), started };
    },
    "ca/status": () => authorities.refresh().then(status),
    "ca/list": (request) =>
      authorities.rotation ? holders.dependents(authorities.rotation, request) : { items: [], cursor: null },
    "ca/retire": async ({ force }) => {
      await authorities.refresh();
      const { rotation } = authorities;
      if (!rotation) throw new MusterError("conflict", "The fleet has only one CA. Run `muster ca rotate` first.");
      if (rotation.retired_at) return status();
      // Retirement deletes the database's copy of the new key, so not even force may leave it only in memory.
      if (!authorities.saved.includes(rotation.next)) {
        throw new MusterError("conflict", "This server has not been able to save the new CA. Its log says why.");
      }
      if (!force) await refuseWhileNeeded(rotation);
      await authorities.retire(rotation._id);
      await authorities.refresh();
      return statusOnceFollowed();
    },
    "ca/report": async ({ fingerprint }, { keyId }) => {
      if (authorities.rotation) await holders.record(keyId, fingerprint);
      return { certificate: authorities.newest.certificate };
    },
  } satisfies Partial<Handlers<"controller", Operator>>;
}
