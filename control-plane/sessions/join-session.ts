import { LRUCache } from "lru-cache";
import type { Logger } from "pino";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ResultOf } from "../../schemas/operations/index.ts";
import type { MqttConnection, MqttSession } from "../../schemas/protocol/gateway.ts";
import type { HostEnrollment } from "../hosts/enrollment.ts";
import type { HostRecord } from "../model/host.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import { Mailbox, type MailboxOptions } from "../requests/mailbox.ts";
import { routesFor } from "../requests/routes.ts";

const PENALTY_MS = 1000;
const ADDRESSES_REMEMBERED = 10_000;

interface JoiningClient {
  address: string;
  /** On the monotonic clock. Until then this connection's requests are refused unread. */
  penalisedUntil: number;
}

function tooManyFailures(): MusterError {
  return new MusterError(
    "rate_limited",
    "Too many joins from this address have failed. Check the token, and try again shortly.",
    PENALTY_MS,
  );
}

/**
 * Serves connections that have no credential yet. An address that keeps failing gets one try a second on each
 * connection. Only failures count, and a new connection always gets its try, so neighbours of a noisy machine can join.
 */
export function joinSessions(
  enrollment: HostEnrollment,
  freshness: FreshnessGate,
  handleError: ErrorHandler,
  log: Logger,
): (connection: MqttConnection) => MqttSession {
  /** For each address, when its budget of failures will be full again. */
  const restoredAt = new LRUCache<string, number>({ max: ADDRESSES_REMEMBERED });

  function allowFailure(address: string): boolean {
    const now = performance.now();
    const costMs = 1000 / limits.failedJoinsPerSecond;
    const debtMs = Math.max(0, (restoredAt.get(address) ?? 0) - now) + costMs;
    if (debtMs > limits.failedJoinBurst * costMs) return false;
    restoredAt.set(address, now + debtMs);
    return true;
  }

  async function attempt(client: JoiningClient, join: () => Promise<HostRecord>): Promise<ResultOf<"join", "enroll">> {
    const { address } = client;
    if (performance.now() < client.penalisedUntil) throw tooManyFailures();
    try {
      const host = await join();
      log.info({ host_id: host._id, state: host.state.admission, address }, "A host joined");
      return { host_id: host._id, state: host.state.admission };
    } catch (error) {
      if (!(error instanceof MusterError)) throw error;
      if (allowFailure(address)) {
        log.warn({ code: error.code, address }, "A join was refused");
        throw error;
      }
      client.penalisedUntil = performance.now() + PENALTY_MS;
      throw error.code === "rate_limited" ? error : tooManyFailures();
    }
  }

  const mailboxOptions: MailboxOptions<JoiningClient> = {
    handleError,
    freshness,
    maxBytes: limits.joinMailboxBytes,
    callers: "host",
    routes: routesFor<"join", JoiningClient>(
      "join",
      {
        enroll: (request, client) => attempt(client, () => enrollment.enroll(request, request.token, client.address)),
        register: (request, client) => attempt(client, () => enrollment.register(request, client.address)),
      },
      ["enroll", "register"],
    ),
  };

  return (connection) => new Mailbox(mailboxOptions, connection, { address: connection.address, penalisedUntil: 0 });
}
