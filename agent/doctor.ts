import { existsSync } from "node:fs";
import { mkdtemp, rm, stat, writeFile } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { probeStreams } from "../client/console/stream-socket.ts";
import { Connection } from "../client/transport/connection.ts";
import { type Hop, HopFailed } from "../client/transport/hops.ts";
import { fetchPinnedCa, WrongServer } from "../client/transport/pinning.ts";
import { messageOf, Problem } from "../schemas/errors.ts";
import { isIngress } from "../schemas/protocol/http.ts";
import { parseJoinString } from "../schemas/protocol/join-string.ts";
import { ignoring, isProblem } from "../system/bugs.ts";
import { checkPorts } from "./discovery/check-permissions.ts";
import { identityPath, type KnownServer, readIdentity } from "./identity/file.ts";
import { readHardware } from "./identity/hardware.ts";
import { requireSameHardware, requireSameServer, serverFrom, underPinnedCa } from "./identity/open.ts";
import { checkIsolation } from "./process/check-isolation.ts";

/** Older than any copy of Muster, so a clock that shows less has not been set. */
const EARLIEST_PLAUSIBLE_TIME = Date.UTC(2026, 0, 1);
const STEP_MS = 10_000;

export interface Finding {
  check: "clock" | "folder" | "identity" | "programs" | "ports" | "server";
  ok: boolean;
  message: string;
  /** Where on the way to a server the connection failed. */
  hop?: Hop;
}

export interface DoctorOptions {
  stateDir: string;
  /** Checks that this server is reachable, for a machine that has not joined. */
  join?: string;
  configFile?: string;
}

function failure(check: Finding["check"]): (error: unknown) => Finding {
  return (error) => ({ check, ok: false, message: messageOf(error) });
}

function finding(check: Finding["check"], run: () => Promise<string>): Promise<Finding> {
  return run().then((message) => ({ check, ok: true, message }), failure(check));
}

async function checkClock(): Promise<string> {
  const reading = `It reads ${new Date().toISOString()}.`;
  if (Date.now() >= EARLIEST_PLAUSIBLE_TIME) return reading;
  throw new Problem(`${reading} The agent works regardless, but its log's times are wrong. Turn on NTP.`);
}

/** Only a real write shows a full disk. */
async function checkFolder(stateDir: string): Promise<string> {
  let nearest = resolve(stateDir);
  while (!existsSync(nearest) && nearest !== dirname(nearest)) nearest = dirname(nearest);
  let scratch: string | undefined;
  try {
    scratch = await mkdtemp(join(nearest, ".muster-doctor-"));
    await writeFile(join(scratch, "probe"), Buffer.alloc(16 * 1024));
  } catch (error) {
    throw new Problem(`Cannot write to ${nearest} (${messageOf(error)}). Free some space, or make it writable.`);
  } finally {
    if (scratch) await rm(scratch, { recursive: true });
  }
  return existsSync(stateDir) ? `${stateDir} is writable.` : `${stateDir} can be made.`;
}

async function checkIdentity({ stateDir, join }: DoctorOptions): Promise<string> {
  const identity = await readIdentity(stateDir);
  if (!identity || "reset" in identity) return "There is none yet. The agent makes one when it joins.";
  const path = identityPath(stateDir);
  if (process.platform !== "win32" && (await stat(path)).mode & 0o077) {
    throw new Problem(`${path} holds this host's secret, and is open to other users. Give it mode 600.`);
  }
  requireSameHardware(stateDir, identity, readHardware());
  if (join) requireSameServer(stateDir, identity, await underPinnedCa(parseJoinString(join), identity.server));
  return identity.host_id
    ? `This machine is ${identity.host_id}. Its CA is ${identity.server.fingerprint}.`
    : "It is saved, but the join has not finished.";
}

/** Connects as a joining host would, and sends no request. Logging in as the host would look like a duplicate agent. */
async function reach(url: string, server: KnownServer): Promise<string> {
  const inTime = (): AbortSignal => AbortSignal.timeout(STEP_MS);
  const ca = isIngress(url) ? undefined : (server.ca ?? (await fetchPinnedCa(url, server.fingerprint, inTime())));
  const connection = await Connection.open({ url, ca, scope: "join", connectTimeoutMs: STEP_MS });
  await connection.close();
  await probeStreams({ url, ca }, inTime());
  return `${url} answers, with a certificate ${ca ? "from the pinned CA" : "that this system trusts"}.`;
}

function checkAddress(url: string, server: KnownServer): Promise<Finding> {
  return reach(url, server).then(
    (message) => ({ check: "server", ok: true, message }),
    (error: unknown) => {
      const hop = error instanceof HopFailed ? error.hop : error instanceof WrongServer ? "TLS" : "server";
      return { ...failure("server")(error), hop };
    },
  );
}

async function checkServer({ stateDir, join }: DoctorOptions): Promise<Finding[]> {
  const known = (await readIdentity(stateDir).catch(ignoring(isProblem)))?.server;
  const server = join ? serverFrom(parseJoinString(join), known) : known;
  if (!server) throw new Problem("No server is known. Give a join string with --join to check the way to one.");
  return Promise.all(server.urls.map((url) => checkAddress(url, server)));
}

/** Looks for what would keep an agent from working. It changes nothing, and is safe beside a running agent. */
export async function checkHost(options: DoctorOptions): Promise<Finding[]> {
  const findings = await Promise.all([
    finding("clock", checkClock),
    finding("folder", () => checkFolder(options.stateDir)),
    finding("identity", () => checkIdentity(options)),
    finding("programs", () => checkIsolation(options.stateDir, options.configFile)),
    checkPorts(options.configFile).then(
      (ports) => ports.map((port): Finding => ({ check: "ports", ...port })),
      failure("ports"),
    ),
    checkServer(options).catch(failure("server")),
  ]);
  return findings.flat();
}
