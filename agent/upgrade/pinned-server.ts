// Root's own record of the server that the service's code may come from. It is never taken from the state folder.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fingerprintOf } from "../../client/transport/pinning.ts";
import { followSuccessions } from "../../client/transport/succession.ts";
import { Problem } from "../../schemas/errors.ts";
import { isIngress } from "../../schemas/protocol/http.ts";
import { formatJoinString, type JoinDetails, parseJoinString } from "../../schemas/protocol/join-string.ts";
import { writeDurably } from "../../system/durable-file.ts";
import type { Installation } from "../../system/releases/installation.ts";
import { tryIgnoringCodes } from "../../system/try.ts";
import { fetchSuccessions, type ReleaseSource } from "./download.ts";

const pathIn = ({ home }: Installation): string => join(home, "server.txt");

export function pinServer(installation: Installation, { urls, fingerprint }: JoinDetails): Promise<void> {
  return writeDurably(pathIn(installation), `${formatJoinString({ urls, fingerprint })}\n`, 0o644);
}

export function pinnedServer(installation: Installation): JoinDetails | undefined {
  return tryIgnoringCodes(["ENOENT"], () => parseJoinString(readFileSync(pathIn(installation), "utf8")));
}

/**
 * `claimed` is what the agent says of its server. Its addresses are tried first, but must show the pinned CA, which an
 * ingress does not. Its CA counts only if the pinned one has signed it as a successor, and the pin then moves on.
 */
export async function pinnedSource(
  installation: Installation,
  claimed: ReleaseSource,
  signal: AbortSignal,
): Promise<ReleaseSource> {
  const pinned = pinnedServer(installation);
  if (!pinned) {
    const advice = "Run the line from `muster installer --agent` on the host, as root.";
    throw new Problem(`Root has not been told which server to take upgrades from. ${advice}`);
  }
  const urls = [...claimed.urls.filter((url) => !isIngress(url)), ...pinned.urls];
  if (claimed.fingerprint !== pinned.fingerprint) {
    const successions = await fetchSuccessions({ urls, fingerprint: claimed.fingerprint }, signal);
    const successor = fingerprintOf(followSuccessions(pinned.fingerprint, successions) ?? "");
    if (successor) {
      pinned.fingerprint = successor;
      await pinServer(installation, pinned);
    }
  }
  return { urls, fingerprint: pinned.fingerprint };
}
