import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { pino } from "pino";
import { startDevices } from "../../agent/devices/index.ts";
import { thisPlatform } from "../../agent/devices/platform.ts";
import { spawnMuster, tempDir, until } from "../support/process.ts";
import { startServer } from "../support/server.ts";
import { fakeMachine, hardware } from "../support/sysfs.ts";

const RESCANS = 50;
const SETTLE_MS = 15_000;
const IDLE_MS = 30_000;
const HOT_PLUGS = 10;

const median = (values: number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1];

function machineWith(count: number) {
  const machine = fakeMachine();
  for (let index = 0; index < count; index++) {
    machine.plug(`${1 + (index >> 4)}.${1 + (index % 16)}`, hardware[index % 2 ? "ft232" : "pico"](`SN${index}`));
  }
  return machine;
}

async function timed(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

async function benchRescan(): Promise<void> {
  const platform = thisPlatform(machineWith(200).env);
  const devices = await startDevices({
    stateDir: tempDir(),
    simulated: false,
    log: pino({ level: "silent" }),
    platform,
  });
  const first = await timed(devices.rescan);
  const times = [];
  for (let round = 0; round < RESCANS; round++) times.push(await timed(devices.rescan));
  await devices.stop();
  const found = (await platform.usb.scan()).length;
  console.log(
    `Scan of ${found} devices: first ${first.toFixed(0)} ms, then ${median(times).toFixed(1)} ms at the median`,
  );
}

/** Of all the process's threads. */
function cpuMs(pid: number): number {
  const threads = readdirSync(`/proc/${pid}/task`);
  return (
    threads.reduce(
      (sum, id) => sum + Number.parseInt(readFileSync(`/proc/${pid}/task/${id}/schedstat`, "utf8"), 10),
      0,
    ) / 1e6
  );
}

async function benchAgent(): Promise<void> {
  const machine = machineWith(32);
  const server = await startServer();
  const { join } = await server.admin.request("tokens/create", {});
  const agent = spawnMuster(["agent", "--state-dir", tempDir(), "--join", join], { env: machine.env });
  const online = (count: number) =>
    until(
      async () => (await server.admin.request("devices/list", {})).items.filter((each) => each.online).length === count,
    );
  try {
    await online(32);
    await sleep(SETTLE_MS);
    const { pid } = agent.child;
    const before = cpuMs(pid);
    const elapsed = await timed(() => sleep(IDLE_MS));
    const share = (100 * (cpuMs(pid) - before)) / elapsed;
    const mebibytes = Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))[1]) / 1024;
    console.log(`Idle agent with 32 devices: ${share.toFixed(2)}% of a core, ${mebibytes.toFixed(0)} MiB resident`);

    const times = [];
    for (let round = 0; round < HOT_PLUGS; round++) {
      machine.plug("9", hardware.ft232(`NEW${round}`));
      times.push(await timed(() => online(33)));
      machine.unplug("9");
      times.push(await timed(() => online(32)));
    }
    console.log(`Plug or unplug to the fleet, by polling alone: ${Math.max(...times).toFixed(0)} ms at worst`);
  } finally {
    await agent.stop();
    await server.dispose();
  }
}

/** Discovery on a sysfs tree of ordinary files. The agent's figures come from /proc, so they need Linux. */
export async function benchDiscovery(): Promise<void> {
  await benchRescan();
  if (process.platform === "linux") await benchAgent();
}

if (process.argv[1] === fileURLToPath(import.meta.url)) await benchDiscovery();
