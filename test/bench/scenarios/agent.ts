import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Device } from "../../../schemas/entities.ts";
import { formatJoinString, parseJoinString } from "../../../schemas/join-string.ts";
import { limits } from "../../../schemas/limits.ts";
import { scopePrefix } from "../../../schemas/topics.ts";
import { MAIN, tempDir, until } from "../../support/process.ts";
import { fakeMachine } from "../../support/sysfs.ts";
import type { Scenario } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import type { Scope } from "../harness/scope.ts";
import { startByteCounter } from "../load/byte-counter.ts";
import { ACTION } from "../load/host.ts";
import { publishPacket } from "../load/wire.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";
import { command } from "./cli.ts";

const DAY_SECONDS = 86_400;
const HEARTBEAT_INTERVALS = [15, 120];
/** A request, a reply and an acknowledgement of each, with the headers of IPv4 and of TCP with timestamps. */
const HEADERS_PER_EXCHANGE = 4 * 52;
/** TLS 1.3 adds a header, a content type and a tag to each record. */
const RECORD_OVERHEAD = 5 + 1 + 16;

/** The real agent, with simulated boards and an action that runs `true`. */
async function startAgent(scope: Scope, { admin }: Muster, url: string) {
  const config = join(tempDir(), "agent.yaml");
  const boards = Array.from({ length: DEVICES_PER_HOST }, (_, slot) => ({ name: `b${slot}`, driver: "simulated" }));
  writeFileSync(config, JSON.stringify({ devices: boards, actions: [{ name: ACTION, run: ["true"] }] }));
  const details = parseJoinString((await admin.request("tokens/create", {})).join);
  const flags = [
    `--state-dir=${tempDir()}`,
    `--config=${config}`,
    `--join=${formatJoinString({ ...details, urls: [url] })}`,
  ];
  const program = startProgram(scope, process.execPath, [MAIN, "agent", ...flags], { env: fakeMachine().env });
  const [, hostId] = await program.waitFor(/Host (\w+) is online/);
  const device: Device = await until(async () => {
    const { items } = await admin.request("devices/list", { host_id: hostId, online: true });
    return items.length === DEVICES_PER_HOST && items[0];
  });
  return { program, device };
}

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
  const { idleHeartbeats, agentTasks, processRuns } = bench.sizes;
  const muster = await startMuster(bench, scope, 1);

  const counter = await startByteCounter(scope, muster.port);
  const idle = await startAgent(scope, muster, counter.url);
  const before = await counter.bytesAfter(2);
  const heartbeatBytes = ((await counter.bytesAfter(idleHeartbeats)) - before) / idleHeartbeats;
  await idle.program.stop();
  report(`An idle agent with ${DEVICES_PER_HOST} devices: a heartbeat and its reply, in TLS`, {
    value: heartbeatBytes,
    unit: "B",
  });
  const claimsPerDay = (DEVICES_PER_HOST * DAY_SECONDS * 1000) / limits.longestWaitMs;
  const claimBytesPerDay = claimsPerDay * (idleClaimBytes(idle.device) + HEADERS_PER_EXCHANGE);
  for (const seconds of HEARTBEAT_INTERVALS) {
    const bytes = (DAY_SECONDS / seconds) * (heartbeatBytes + HEADERS_PER_EXCHANGE) + claimBytesPerDay;
    report(`Its day on the wire at ${seconds} s a heartbeat, derived`, { value: bytes / 1e6, unit: "MB" });
  }

  const { device_id } = (await startAgent(scope, muster, `mqtts://127.0.0.1:${muster.port}`)).device;
  const byLibrary = await muster.phase("agent-tasks", () =>
    medianOf(agentTasks, () => timed(() => muster.admin.run({ action: ACTION, device_id }))),
  );
  const byCommand = await medianOf(processRuns, () =>
    timed(() => command(muster, "run", ACTION, "--device", device_id)),
  );
  const succeeded = await muster.db.collection("tasks").countDocuments({ state: "succeeded", "attempts.exit_code": 0 });
  assert.equal(succeeded, agentTasks + processRuns, "some tasks are not stored as a success");
  report("A no-op task on the real agent, by the library, median", byLibrary);
  report("The same by `muster run`, whole process", byCommand);
};
