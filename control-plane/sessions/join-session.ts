import { LRUCache } from "lru-cache";
import type { Logger } from "pino";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { ResultOf } from "../../schemas/operations/index.ts";
import type { Peer, Session } from "../../schemas/protocol/gateway.ts";
import type { Enrollment } from "../hosts/enrollment.ts";
import type { HostRecord } from "../model/host.ts";
import type { Explain } from "../requests/failures.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import { Mailbox, type MailboxKind } from "../requests/mailbox.ts";
import { routesFor } from "../requests/routes.ts";

const PENALTY_MS = 1000;
const ADDRESSES_REMEMBERED = 10_000;

interface Applicant {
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
  enrollment: Enrollment,
  gate: FreshnessGate,
  explain: Explain,
  log: Logger,
): (peer: Peer) => Session {
  /** For each address, when its allowance of failures will be whole again. */
  const restoredAt = new LRUCache<string, number>({ max: ADDRESSES_REMEMBERED });

  function allowFailure(address: string): boolean {
    const now = performance.now();
    const costMs = 1000 / limits.failedJoinsPerSecond;
    const debtMs = Math.max(0, (restoredAt.get(address) ?? 0) - now) + costMs;
    if (debtMs > limits.failedJoinBurst * costMs) return false;
    restoredAt.set(address, now + debtMs);
    return true;
  }

  async function attempt(applicant: Applicant, join: () => Promise<HostRecord>): Promise<ResultOf<"join", "enroll">> {
    const { address } = applicant;
    if (performance.now() < applicant.penalisedUntil) throw tooManyFailures();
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
      applicant.penalisedUntil = performance.now() + PENALTY_MS;
      throw error.code === "rate_limited" ? error : tooManyFailures();
    }
  }

  const kind: MailboxKind<Applicant> = {
    explain,
    gate,
    maxBytes: limits.joinMailboxBytes,
    callers: "host",
    routes: routesFor<"join", Applicant>(
      "join",
      {
        enroll: (request, applicant) =>
          attempt(applicant, () => enrollment.enroll(request, request.token, applicant.address)),
        register: (request, applicant) => attempt(applicant, () => enrollment.register(request, applicant.address)),
      },
      ["enroll", "register"],
    ),
  };

  return (peer) => {
    const mailbox = new Mailbox(kind, peer, { address: peer.address, penalisedUntil: 0 });
    return {
      receive: (operation, payload) => mailbox.receive(operation, payload),
      finish: () => mailbox.finish(),
      close: () => {},
    };
  };
}
