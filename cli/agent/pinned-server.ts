// Root's own record of the server that the service's code may come from. It is never taken from the state folder.
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import type { ReleaseSource } from "../../agent/upgrade/download.ts";
import { Problem } from "../../schemas/errors.ts";
import { isIngress } from "../../schemas/protocol/http.ts";
import { formatJoinString, type JoinDetails, parseJoinString } from "../../schemas/protocol/join-string.ts";
import { writeDurably } from "../../system/durable-file.ts";
import type { Installation } from "../../system/releases/installation.ts";

const pathIn = ({ home }: Installation): string => join(home, "server.txt");

export function pinServer(installation: Installation, { urls, fingerprint }: JoinDetails): Promise<void> {
  return writeDurably(pathIn(installation), `${formatJoinString({ urls, fingerprint })}\n`, 0o644);
}

/** A hint is an address to try first, where the pinned CA must still be shown. An ingress has none to show. */
export async function pinnedSource(installation: Installation, hints: string[]): Promise<ReleaseSource> {
  const text = await readFile(pathIn(installation), "utf8").catch((cause: unknown) => {
    const advice = "Run the line from `muster installer --agent` on the host, as root.";
    throw new Problem(`Root has not been told which server to take upgrades from. ${advice}`, { cause });
  });
  const { urls, fingerprint } = parseJoinString(text);
  return { fingerprint, urls: [...hints.filter((url) => !isIngress(url)), ...urls] };
}
