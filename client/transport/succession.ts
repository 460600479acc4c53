import { verify, X509Certificate } from "node:crypto";
import { type Succession, successionStatement } from "../../schemas/protocol/succession.ts";
import { isLibraryError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { fingerprintOf } from "./pinning.ts";

function isGenuine({ from, to, signature }: Succession): boolean {
  const check = (): boolean =>
    verify(
      "sha256",
      Buffer.from(successionStatement(to)),
      new X509Certificate(from).publicKey,
      Buffer.from(signature, "base64"),
    );
  return tryIgnoring(isLibraryError, check) ?? false;
}

/**
 * The newest CA, as PEM, that the pinned one leads to; undefined if it has no successor. The list may come from anyone,
 * but whoever has the pinned CA's key can forge it. So it is only for a client that has no credential to log in with.
 */
export function followSuccessions(fingerprint: string, successions: Succession[]): string | undefined {
  const step = successions.find((each) => fingerprintOf(each.from) === fingerprint && isGenuine(each));
  const next = step && fingerprintOf(step.to);
  if (!step || !next) return undefined;
  const rest = successions.filter((each) => each !== step);
  return followSuccessions(next, rest) ?? step.to;
}
