import { readFileSync } from "node:fs";
import { join } from "node:path";
import { connectVerified, fingerprintOf } from "../../../client/transport/pinning.ts";
import { parseAuthorities } from "../../../control-plane/access/certificate-authority.ts";
import { until } from "../../support/process.ts";

export const QUICK_HEARTBEATS = ["--heartbeat-seconds", "1"];

export const authoritiesIn = (dataDir: string) => parseAuthorities(readFileSync(join(dataDir, "ca-key.pem"), "utf8"));
export const fingerprintsIn = (dataDir: string) => authoritiesIn(dataDir).map(({ fingerprint }) => fingerprint);
export const fingerprintInProfile = (path: string) => fingerprintOf(JSON.parse(readFileSync(path, "utf8")).ca);

/** Rejects with WrongServer unless the server proves itself under this CA. */
export async function verifyAt(url: string, ca: string, protocol: "mqtt" | "http" = "mqtt") {
  (await connectVerified({ url, ca }, protocol, AbortSignal.timeout(30_000))).destroy();
}

/** Why each host, key or token depends on the old CA, by its id. */
export async function dependents(server, kind: string) {
  const { items } = await server.admin.request("ca/list", { kind }, { retryMs: 60_000 });
  return Object.fromEntries(items.map(({ id, reason }) => [id, reason]));
}

export const hasNewCa = (server, hostId: string) => until(async () => !(await dependents(server, "hosts"))[hostId]);
