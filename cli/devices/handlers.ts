import type { Controller, Device } from "../../client/index.ts";
import { describeSignature } from "../../schemas/inputs.ts";
import { formatSpan } from "../../schemas/spans.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { runBulk, splitLabelArguments } from "../remote/bulk.ts";
import type { RemoteFlags, TargetFlags } from "../remote/flags.ts";
import { listAll } from "../remote/lists.ts";
import { withController } from "../remote/requests.ts";
import {
  byName,
  type Columns,
  describeDevicePresence,
  formatLabels,
  printDetails,
  printList,
  printTable,
  relativeTime,
} from "../remote/tables.ts";
import { printJson, printToStderr } from "../terminal.ts";

interface DeviceListFlags extends RemoteFlags {
  selector?: string;
  host?: string;
  search?: string;
  held?: boolean;
  free?: boolean;
  mine?: boolean;
  all?: boolean;
}

type DeviceChangeFlags = TargetFlags & { reason?: string };
export type DeviceChange = "quarantine" | "release" | "retire" | "restore";

function describeHolder({ holder }: Device): string | undefined {
  if (!holder) return undefined;
  const { reserved, name, action, until } = holder;
  if (name === undefined) return reserved ? "reserved" : "in use";
  return `${name} (${reserved ? "reserved" : action}${until ? `, ends ${relativeTime(until)}` : ""})`;
}

function columns(hostNames?: Map<string, string>): Columns<Device> {
  return {
    DEVICE: ({ device_id }) => device_id,
    NAME: ({ name }) => name,
    HOST: ({ host_id }) => hostNames?.get(host_id) ?? host_id,
    DRIVER: ({ driver }) => driver.type,
    STATE: ({ state, blocked }) => (blocked ? `${state}, ${blocked.reason.replace("_", " ")}` : state),
    PRESENCE: describeDevicePresence,
    HOLDER: describeHolder,
    LABELS: ({ labels }) => formatLabels(labels),
  };
}

export function list({ selector, host, search, held, free, mine, all, ...flags }: DeviceListFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const owner = host === undefined ? undefined : await controller.request("hosts/resolve", { reference: host });
    const holder = mine ? controller.profile.key_id : undefined;
    const filters = { selector, host_id: owner?.host_id, search, held: free ? false : held, holder };
    // A pending host gets no name, since nobody has checked the one that it chose.
    const wanted = flags.json ? {} : { names: true, history: false, details: false };
    const { items, names } = await listAll(controller, "devices", { ...filters, ...wanted });
    const devices = byName(items.filter(({ state }) => all || state !== "retired"));
    const none = Object.values(filters).some((given) => given !== undefined)
      ? "No device matches."
      : "There are no devices yet.";
    printList(flags, devices, columns(names), none);
  });
}

export function show(reference: string, flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const device = await controller.request("devices/resolve", { reference });
    // A key that is confined to the device's pool may not see its host.
    const host = await controller.request("hosts/get", { host_id: device.host_id }).catch(ignoring(isProblem));
    const { items } = await controller.request("tasks/actions", { device_id: device.device_id });
    const signatures = Object.fromEntries(items.map(({ action, signature }) => [action, signature]));
    if (flags.json) return printJson({ ...device, signatures });
    const takes = items.map(({ action, signature }) => [`  ${action}`, signature && describeSignature(signature)]);
    const facts = {
      Device: device.device_id,
      Name: device.name,
      Host: host ? `${host.host_id} (${host.name}, ${host.state})` : device.host_id,
      State: device.state,
      Presence: describeDevicePresence(device),
      Holder: device.holder && [describeHolder(device), device.holder.task_id].filter(Boolean).join(", as "),
      Blocked: device.blocked?.message,
      Fault: device.fault,
      Quarantine: device.quarantine && `${device.quarantine.reason} (by ${device.quarantine.by})`,
      "Moved from": device.replaces?.includes(device.moved_from ?? "") ? undefined : device.moved_from,
      Replaces: device.replaces?.join(", "),
      "Replaced by": device.replaced_by,
      Reference: device.local_ref,
      Driver: device.driver.type,
      Details: device.driver.metadata && JSON.stringify(device.driver.metadata),
      Labels: formatLabels(device.labels),
      Actions: device.actions.join(", "),
      ...Object.fromEntries(takes),
      "Longest reservation": device.reservation_limit_ms ? formatSpan(device.reservation_limit_ms) : undefined,
      Services: device.services?.join(", ") || undefined,
    };
    printDetails(facts, device.history);
  });
}

export function replace(old: string, successor: string, flags: RemoteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const idOf = async (reference: string): Promise<string> =>
      (await controller.request("devices/resolve", { reference })).device_id;
    const ids = { device_id: await idOf(old), new_device_id: await idOf(successor) };
    const device = await controller.request("devices/replace", ids);
    if (flags.json) return printJson(device);
    const { names } = await listAll(controller, "devices", { host_id: device.host_id, names: true });
    printTable([device], columns(names));
    printToStderr(`muster: ${ids.device_id} is retired, and ${device.device_id} replaces it.`);
  });
}

async function select(controller: Controller, selector: string, retired = false): Promise<Device[]> {
  const { items } = await listAll(controller, "devices", { selector, history: false });
  return byName(items.filter(({ state }) => (state === "retired") === retired));
}

export function change(verb: DeviceChange, references: string[], flags: DeviceChangeFlags): Promise<void> {
  const matching: typeof select = (controller, selector) => select(controller, selector, verb === "restore");
  const fields = { reason: flags.reason };
  return runBulk({ operation: `devices/${verb}`, fields, columns: columns(), select: matching }, references, flags);
}

export function label(words: string[], flags: TargetFlags): Promise<void> {
  const { references, ...fields } = splitLabelArguments(words);
  return runBulk({ operation: "devices/label", fields, columns: columns(), select }, references, flags);
}
