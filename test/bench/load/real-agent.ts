import { writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Device } from "../../../schemas/entities/fleet.ts";
import { limits } from "../../../schemas/limits.ts";
import { formatJoinString, parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { tempDir, until } from "../../support/process.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";
import type { Muster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import type { Scope } from "../harness/scope.ts";
import { ACTION } from "./host.ts";

const ACTIONS = [
  { name: ACTION, run: ["true"] },
  { name: "print", run: ["head", "-c", "{params.bytes}", "/dev/urandom"], params: { bytes: { type: "integer" } } },
  { name: "copy", run: ["cp", "{files.image}", "{out}/image"], files: { image: {} } },
  { name: "take", run: ["test", "-s", "{files.image}"], files: { image: {} } },
  {
    name: "text",
    run: ["sh", "-c", 'base64 /dev/urandom | head -c "$0"', "{params.bytes}"],
    params: { bytes: { type: "integer" } },
  },
  {
    name: "scatter",
    run: ["sh", "-c", 'for n in $(seq "$0"); do echo $n > out/$n; done', "{params.count}"],
    params: { count: { type: "integer" } },
  },
];
const SOCKETS_PER_BUS = 100;

interface AgentOptions {
  url?: string;
  /** Its boards are USB adapters on a sysfs tree of ordinary files, in place of simulated ones. */
  usb?: boolean;
  /** More of a simulated board's config. */
  declare?(slot: number): object;
}

/** Joins the real agent, and waits until its boards are online. */
export async function startAgent(scope: Scope, muster: Muster, boards: number, options: AgentOptions = {}) {
  const { url = `mqtts://127.0.0.1:${muster.port}`, usb, declare } = options;
  const { admin } = muster;
  const [config, machine, listed] = [join(tempDir(), "agent.yaml"), fakeMachine(), []];
  for (let slot = 0; slot < boards; slot++) {
    const [bus, socket] = [1 + Math.floor(slot / SOCKETS_PER_BUS), 1 + (slot % SOCKETS_PER_BUS)];
    if (usb) machine.plug(`${socket}`, hardware.ft232(`SN${slot}`), { bus, controller: `pci0000:00/0000:00:${bus}.0` });
    else listed.push({ name: `b${slot}`, driver: "simulated", ...declare?.(slot) });
  }
  writeFileSync(config, JSON.stringify({ devices: listed, actions: ACTIONS }));
  const details = parseJoinString((await admin.request("tokens/create", {})).join);
  const flags = [
    `--state-dir=${tempDir()}`,
    `--config=${config}`,
    `--join=${formatJoinString({ ...details, urls: [url] })}`,
  ];
  const program = startProgram(scope, process.execPath, [muster.main, "agent", ...flags], { env: machine.env });
  const [, hostId] = await program.waitFor(/Host (\w+) is online/);
  const devices: Device[] = await until(async () => {
    const { items } = await admin.request("devices/list", { host_id: hostId, online: true, limit: limits.pageItems });
    return items.length === boards && items;
  });
  return { program, devices };
}
