import type { Device } from "../../../schemas/entities/fleet.ts";
import { limits } from "../../../schemas/limits.ts";
import { scopePrefix } from "../../../schemas/protocol/topics.ts";
import type { Scenario } from "../harness/bench.ts";
import { startMuster } from "../harness/muster.ts";
import { startByteCounter } from "../load/byte-counter.ts";
import { startAgent } from "../load/real-agent.ts";
import { publishPacket } from "../load/wire.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";

const DAY_SECONDS = 86_400;
const HEARTBEAT_INTERVALS = [15, 120];
/** A request, a reply and an acknowledgement of each, with the headers of IPv4 and of TCP with timestamps. */
const HEADERS_PER_EXCHANGE = 4 * 52;
/** TLS 1.3 adds a header, a content type and a tag to each record. */
const RECORD_OVERHEAD = 5 + 1 + 16;

/** A claim that waits in vain is too rare to wait for, so its size is worked out from its packets. */
function idleClaimBytes({ host_id, device_id }: Device): number {
  const messages = {
    claim: { request_id: "1000", device_id, wait_ms: limits.longestWaitMs },
    reply: { request_id: "1000", ok: true, result: { assignment: null } },
  };
  return Object.entries(messages)
    .map(([name, body]) => publishPacket(scopePrefix("host", host_id) + name, JSON.stringify(body)).length)
    .reduce((sum, bytes) => sum + bytes + RECORD_OVERHEAD, 0);
}

export const agent: Scenario = async (bench, scope) => {
  const { report } = bench;
  const { idleHeartbeats } = bench.sizes;
  const muster = await startMuster(bench, scope, { heartbeatSeconds: 1 });

  const counter = await startByteCounter(scope, muster.port);
  const idle = await startAgent(scope, muster, DEVICES_PER_HOST, { url: counter.url });
  const before = await counter.bytesAfter(2);
  const heartbeatBytes = ((await counter.bytesAfter(idleHeartbeats)) - before) / idleHeartbeats;
  await idle.program.stop();
  report(`An idle agent with ${DEVICES_PER_HOST} devices: a heartbeat and its reply, in TLS`, {
    value: heartbeatBytes,
    unit: "B",
  });
  const claimsPerDay = (DEVICES_PER_HOST * DAY_SECONDS * 1000) / limits.longestWaitMs;
  const claimBytesPerDay = claimsPerDay * (idleClaimBytes(idle.devices[0]) + HEADERS_PER_EXCHANGE);
  for (const seconds of HEARTBEAT_INTERVALS) {
    const bytes = (DAY_SECONDS / seconds) * (heartbeatBytes + HEADERS_PER_EXCHANGE) + claimBytesPerDay;
    report(`Its day on the wire at ${seconds} s a heartbeat, derived`, { value: bytes / 1e6, unit: "MB" });
  }
};
