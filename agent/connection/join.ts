import { hostname } from "node:os";
import type { Logger } from "pino";
import type { Connection } from "../../client/transport/connection.ts";
import { messageOf } from "../../schemas/errors.ts";
import { joinOperations } from "../../schemas/operations/join.ts";
import { backUp, identityPath } from "../identity/file.ts";
import { hardwareSerial } from "../identity/hardware.ts";
import { tokenDigest, withSecret } from "../identity/secrets.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { Dialer } from "./dialer.ts";
import { isJoinRefusal } from "./failures.ts";

async function requestAdmission(store: IdentityStore, connection: Connection<"join">): Promise<string> {
  const { instance_id, token, name, labels } = store.current;
  const fields = {
    instance_id,
    name,
    labels,
    // A hostname that the server would refuse is left out, so that it cannot prevent the join.
    hostname: joinOperations.register.request.shape.hostname.safeParse(hostname()).data,
    hardware_serial: hardwareSerial(),
  };
  const admission = await withSecret(store, (secret) =>
    token
      ? connection.request("enroll", { ...fields, secret, token })
      : connection.request("register", { ...fields, secret }),
  );
  return admission.host_id;
}

/** Gets a host id, or presents a new token if this host has one already. Safe to repeat after any failure. */
export async function joinServer(
  store: IdentityStore,
  dialer: Dialer,
  log: Logger,
  signal: AbortSignal,
): Promise<void> {
  const { host_id: formerId, token } = store.current;
  const connection = await dialer.asJoiner(signal);
  const disconnect = (): void => void connection.close();
  signal.addEventListener("abort", disconnect);
  try {
    const hostId = await requestAdmission(store, connection);
    if (formerId && hostId !== formerId) {
      const backup = await backUp(identityPath(store.stateDir));
      log.warn(`The token made this machine ${hostId}. Its identity as ${formerId} is kept in ${backup}.`);
    }
    const joined = { host_id: hostId, token: undefined, used_token_sha256: token && tokenDigest(token) };
    await (hostId === formerId ? store.remember(joined) : store.save(joined));
  } catch (error) {
    if (!formerId || !isJoinRefusal(error)) throw error;
    log.warn(`The join string's token was refused, so this host carries on as ${formerId}. ${messageOf(error)}`);
    await store.remember({ token: undefined });
  } finally {
    signal.removeEventListener("abort", disconnect);
    disconnect();
  }
}
