import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { pino } from "pino";
import { startDevices } from "../../agent/devices/index.ts";
import { thisPlatform } from "../../agent/discovery/platform.ts";
import { spawnMuster, tempDir, until } from "../support/process.ts";
import { startServer } from "../support/server.ts";
import { fakeMachine, hardware } from "../support/sysfs.ts";
import type { Bench } from "./harness/bench.ts";
import { medianOf, residentKib, timed } from "./harness/meter.ts";
import type { Sizes } from "./sizes.ts";

type Report = Bench["report"];

function machineWith(count: number) {
  const machine = fakeMachine();
  for (let index = 0; index < count; index++) {
    machine.plug(`${1 + (index >> 4)}.${1 + (index % 16)}`, hardware[index % 2 ? "ft232" : "pico"](`SN${index}`));
  }
  return machine;
}

async function benchRescan(report: Report, rescans: number): Promise<void> {
  const platform = thisPlatform(machineWith(200).env);
  const devices = await startDevices({
    stateDir: tempDir(),
    simulated: false,
    log: pino({ level: "silent" }),
    platform,
  });
  const first = await timed(devices.rescan);
  const again = await medianOf(rescans, () => timed(devices.rescan));
  await devices.stop();
  const found = (await platform.usb.scan()).length;
  report(`First scan of ${found} USB devices`, { value: first, unit: "ms" });
  report("Each later scan, median", again);
}

/** Of all the process's threads, in finer steps than the meter's: an idle agent uses few ticks. */
function cpuMs(pid: number): number {
  const threads = readdirSync(`/proc/${pid}/task`);
  return (
    threads.reduce(
      (sum, id) => sum + Number.parseInt(readFileSync(`/proc/${pid}/task/${id}/schedstat`, "utf8"), 10),
      0,
    ) / 1e6
  );
}

async function benchAgent(report: Report, { settleMs, idleMs, hotPlugs }: Sizes["discovery"]): Promise<void> {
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
    await sleep(settleMs);
    const { pid } = agent.child;
    const before = cpuMs(pid);
    const elapsed = await timed(() => sleep(idleMs));
    const share = (100 * (cpuMs(pid) - before)) / elapsed;
    report("An idle agent with 32 devices: CPU", { value: share, unit: "% of a core" }, { atMost: 1 });
    report("Its resident memory", { value: residentKib(pid) / 1024, unit: "MiB" }, { atMost: 90 });

    const times = [];
    for (let round = 0; round < hotPlugs; round++) {
      machine.plug("9", hardware.ft232(`NEW${round}`));
      times.push(await timed(() => online(33)));
      machine.unplug("9");
      times.push(await timed(() => online(32)));
    }
    report(
      "Plug or unplug to the fleet, by polling alone, at worst",
      { value: Math.max(...times), unit: "ms" },
      { atMost: 2000 },
    );
  } finally {
    await agent.stop();
    await server.dispose();
  }
}

/** Discovery on a sysfs tree of ordinary files. */
export async function benchDiscovery(report: Report, sizes: Sizes["discovery"]): Promise<void> {
  await benchRescan(report, sizes.rescans);
  await benchAgent(report, sizes);
}
