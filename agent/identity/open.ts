import { randomUUID } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import type { Logger } from "pino";
import { firstAnswer } from "../../client/transport/first-answer.ts";
import { connectVerified, fetchPinnedCa } from "../../client/transport/pinning.ts";
import { Problem } from "../../schemas/errors.ts";
import { describeFaults, type Labels } from "../../schemas/fields.ts";
import { joinOperations } from "../../schemas/operations/join.ts";
import { isIngress } from "../../schemas/protocol/http.ts";
import { type JoinDetails, parseJoinString } from "../../schemas/protocol/join-string.ts";
import {
  backUp,
  type Identity,
  identityPath,
  type KnownServer,
  readIdentity,
  resetCommand,
  writeIdentity,
} from "./file.ts";
import { type HardwareIds, hardwareChange, readHardware } from "./hardware.ts";
import { newSecret, tokenDigest } from "./secrets.ts";
import { IdentityStore } from "./store.ts";

const PROBE_TIMING = { headStartMs: 1000, timeoutMs: 10_000 };

export interface IdentityOptions {
  stateDir: string;
  /** Needed once. Later it can bring new addresses, or a token that admits a pending host. */
  join?: string;
  /** The name and labels that the host gives itself when it joins. */
  name?: string;
  labels?: Labels;
  /** Confirms that this is the same host, though its hardware has changed. */
  sameHost?: boolean;
  log: Logger;
}

type NameAndLabels = Pick<Identity, "name" | "labels">;

export function validNameAndLabels({ name, labels }: NameAndLabels): NameAndLabels {
  const parsed = joinOperations.register.request.pick({ name: true, labels: true }).safeParse({ name, labels });
  if (!parsed.success) throw new Problem(`Correct --name or --label (${describeFaults(parsed.error)}).`);
  return { ...(name && { name }), ...(labels && Object.keys(labels).length > 0 && { labels }) };
}

function isPinned(fingerprint: string, known: KnownServer): boolean {
  return fingerprint === known.fingerprint || (known.former_fingerprints?.includes(fingerprint) ?? false);
}

/**
 * During a rotation, a join string names a CA that this host may not have yet. If a server at its addresses has both
 * that and the pinned one, the string is given the pinned fingerprint. The new CA is then learnt as any host learns it.
 */
export async function underPinnedCa(join: JoinDetails, known: KnownServer | undefined): Promise<JoinDetails> {
  if (!known?.ca || isPinned(join.fingerprint, known) || join.urls.some(isIngress)) return join;
  const hasBoth = async (url: string, signal: AbortSignal): Promise<void> => {
    await fetchPinnedCa(url, join.fingerprint, signal);
    (await connectVerified({ url, ca: known.ca }, "mqtt", signal)).destroy();
  };
  const found = await firstAnswer(join.urls, new Map(), { ...PROBE_TIMING, reach: hasBoth });
  return found ? { ...join, fingerprint: known.fingerprint } : join;
}

/** The server that a join string names, keeping the CA and the learnt addresses if it is the one already pinned. */
export function serverFrom({ urls, fingerprint }: JoinDetails, known?: KnownServer): KnownServer {
  return known && isPinned(fingerprint, known) ? { ...known, urls } : { urls, fingerprint };
}

export function requireSameHardware(stateDir: string, saved: Identity, hardware: HardwareIds): void {
  const change = hardwareChange(saved.hardware, hardware);
  if (!change) return;
  throw new Problem(
    `The identity of ${saved.host_id ?? "this agent"} was made on other hardware (${change}). ` +
      `If this disk is a copy, run ${resetCommand(stateDir)} to give this machine its own identity. ` +
      "If the disk has moved and the old machine is gone, start the agent once with --same-host.",
  );
}

/** Anyone can quote a fingerprint, so it does not vouch for an ingress that the host has not trusted before. */
function isSameServer({ urls, fingerprint }: JoinDetails, known: KnownServer): boolean {
  const trusted = known.urls.filter(isIngress).map((url) => new URL(url).hostname);
  const vouchedFor = (url: string): boolean => !isIngress(url) || trusted.includes(new URL(url).hostname);
  return isPinned(fingerprint, known) && urls.every(vouchedFor);
}

export function requireSameServer(stateDir: string, saved: Identity, join: JoinDetails): void {
  if (!saved.host_id || isSameServer(join, saved.server)) return;
  const other = isPinned(join.fingerprint, saved.server)
    ? "an ingress that it has no reason to trust"
    : "a server with another CA";
  throw new Problem(
    `This machine is ${saved.host_id} on the server at ${saved.server.urls.join(", ")}, and the join string is for ` +
      `${other}. To stay, leave out --join. To move, run ${resetCommand(stateDir)} first.`,
  );
}

async function resume(
  saved: Identity,
  join: JoinDetails | undefined,
  description: NameAndLabels,
  { stateDir, sameHost, log }: IdentityOptions,
): Promise<IdentityStore> {
  const store = new IdentityStore(stateDir, saved, log);
  const hardware = readHardware();
  if (sameHost && hardwareChange(saved.hardware, hardware)) await store.save({ hardware });
  requireSameHardware(stateDir, store.current, hardware);
  await store.remember({ hardware: { ...store.current.hardware, ...hardware } });

  const token = join?.token && tokenDigest(join.token) !== saved.used_token_sha256 ? join.token : undefined;
  const joinDetails = join && { server: serverFrom(join, saved.server), token };
  if (!saved.host_id) {
    await store.save({ ...joinDetails, ...description });
    return store;
  }
  await store.remember({ ...joinDetails });
  if (!isDeepStrictEqual({ ...saved, ...description }, saved)) {
    log.warn("--name and --label count only when a host first joins. Use `muster hosts label` to change labels now.");
  }
  return store;
}

/**
 * Loads the identity, or makes one in a folder that has none. When this resolves, all that a first join will send is
 * on disk. The caller holds the folder's lock.
 */
export async function openIdentity(options: IdentityOptions): Promise<IdentityStore> {
  const { stateDir, log } = options;
  const given = options.join ? parseJoinString(options.join) : undefined;
  const description = validNameAndLabels(options);
  const saved = await readIdentity(stateDir);
  const join = given && saved && "secret" in saved ? await underPinnedCa(given, saved.server) : given;

  if (saved && "secret" in saved) {
    if (!join || isSameServer(join, saved.server)) return resume(saved, join, description, options);
    requireSameServer(stateDir, saved, join);
    // The first server may have seen this secret, and even made a host of it. The second gets another.
    if (saved.server.ca || saved.server.urls.some(isIngress)) {
      const backup = await backUp(identityPath(stateDir));
      log.warn(`Giving up the unfinished join to ${saved.server.urls.join(", ")}. Its details are kept in ${backup}.`);
    }
  }

  const server = join ? serverFrom(join, saved?.server) : saved?.server;
  if (!server) {
    throw new Problem(
      `The agent in ${stateDir} has not joined a server. Start it once with --join and the string that ` +
        "`muster token create` prints.",
    );
  }
  const identity: Identity = {
    instance_id: randomUUID(),
    secret: newSecret(),
    token: join?.token,
    ...description,
    hardware: readHardware(),
    server,
  };
  await writeIdentity(stateDir, identity);
  return new IdentityStore(stateDir, identity, log);
}
