import { randomBytes } from "node:crypto";
import type { RequestOf } from "../../schemas/operations/index.ts";
import { SIMULATED_ACTION, simulatedInstancePrefix } from "../../schemas/simulation.ts";

const SITES = ["berlin", "austin", "taipei", "oslo", "pune"];
const MACHINES = [
  { model: "pi5", arch: "arm64" },
  { model: "nuc", arch: "x64" },
  { model: "cm4", arch: "arm64" },
];
const BOARDS = ["esp32-s3", "nrf52840", "stm32f4", "rp2350", "pixel-8", "imx8", "samd21"];
const HOSTS_PER_RACK = 8;

export type HostCondition = "working" | "pending" | "draining" | "offline";
export type DeviceCondition = "working" | "unplugged" | "faulty" | "quarantined";

export interface PlannedDevice {
  condition: DeviceCondition;
  description: RequestOf<"host", "devices/enroll">;
}

export interface PlannedHost {
  condition: HostCondition;
  registration: RequestOf<"join", "register">;
  devices: PlannedDevice[];
}

/** Pending hosts are limited on the server, and real ones need the room. */
function hostCondition(index: number): HostCondition {
  if (index % 25 === 7 && index < 500) return "pending";
  if (index % 40 === 9) return "draining";
  return index % 30 === 5 ? "offline" : "working";
}

function deviceCondition(serial: number): DeviceCondition {
  if (serial % 23 === 11) return "unplugged";
  if (serial % 97 === 14) return "faulty";
  return serial % 89 === 17 ? "quarantined" : "working";
}

function pick<Item>(items: Item[], index: number): Item {
  return items[index % items.length] as Item;
}

function planDevice(serial: number, port: number): PlannedDevice {
  const board = pick(BOARDS, serial);
  return {
    condition: deviceCondition(serial),
    description: {
      local_ref: `simulated:port-${port}`,
      name: `${board}-${serial + 1}`,
      driver: { type: "simulated" },
      labels: { board, rev: pick(["a", "b", "b", "c", "c"], serial) },
      actions: [SIMULATED_ACTION],
    },
  };
}

/** Describes one simulated host. Its names, labels and states depend only on its index. */
export function planHost(run: string, index: number, deviceCount: number): PlannedHost {
  const site = pick(SITES, index);
  const { model, arch } = pick(MACHINES, index);
  const indexInSite = Math.floor(index / SITES.length);
  const name = `sim-${site}-${model}-${String(indexInSite + 1).padStart(2, "0")}`;
  return {
    condition: hostCondition(index),
    registration: {
      instance_id: `${simulatedInstancePrefix(run)}${randomBytes(12).toString("hex")}`,
      secret: randomBytes(32).toString("base64url"),
      name,
      hostname: name,
      hardware_serial: `SIMULATED-${index + 1}`,
      labels: { site, arch, rack: `r${Math.floor(indexInSite / HOSTS_PER_RACK) + 1}` },
    },
    devices: Array.from({ length: deviceCount }, (_, port) => planDevice(index * deviceCount + port, port + 1)),
  };
}
