import type { Device } from "../../schemas/entities/fleet.ts";
import { MusterError } from "../../schemas/errors.ts";
import { type DeviceRecord, type DeviceStore, deviceLabels, deviceView } from "../model/device.ts";
import { changeAdmission, quarantine, rewordQuarantine } from "../model/device-changes.ts";
import type { HostStore } from "../model/host.ts";
import { changeOperatorLabels, describeLabelChange, sameLabels } from "../model/labels.ts";
import { askedBy, historyNote } from "../model/lifecycle.ts";
import { canSee, type Operator, type Viewer, visibleTo } from "../model/operator.ts";
import { resolveHost } from "../model/search.ts";
import type { Handlers } from "../requests/routes.ts";
import type { Decide } from "../storage/entity.ts";
import { idPrefix, onlyMatch } from "../storage/queries.ts";
import type { LabelInheritance } from "./label-inheritance.ts";
import { checkIfPoolChanged } from "./moves.ts";
import { replaceDevice } from "./replacement.ts";

/** The one device that an id, a prefix, a name or a `host/name` pair means. */
export async function resolveDevice(
  hosts: HostStore,
  devices: DeviceStore,
  reference: string,
  operator: Operator,
): Promise<DeviceRecord> {
  /** Names count only on admitted hosts, and a device in service hides those that are not. */
  async function withName(name: string, hostId?: string): Promise<DeviceRecord[]> {
    const named = await devices.collection
      .find({ $and: [{ name, host_id: hostId }, ...visibleTo(operator)] })
      .toArray();
    const owners = await Promise.all(named.map(({ host_id }) => hosts.get(host_id)));
    const inService = named.filter(({ state }, index) => {
      const owner = owners[index]?.state.admission;
      return state.admission !== "retired" && owner !== "pending" && owner !== "revoked";
    });
    return inService.length > 0 ? inService : named.filter((_, index) => hostId ?? owners[index]?.admitted_at);
  }

  const [byId, byName] = await Promise.all([
    devices.page([idPrefix(reference), ...visibleTo(operator)], { limit: 20 }),
    withName(reference),
  ]);
  const matches = [...byId.items, ...byName];
  const slash = reference.indexOf("/");
  if (matches.length === 0 && slash > 0) {
    const host = await resolveHost(hosts, reference.slice(0, slash), operator);
    matches.push(...(await withName(reference.slice(slash + 1), host._id)));
  }
  return onlyMatch("device", reference, matches);
}

/** What operators can do with devices. Each is safe to repeat. */
export function operatorDeviceOperations(
  hosts: HostStore,
  devices: DeviceStore,
  inheritance: LabelInheritance,
  withdrawOffers: (deviceId: string) => Promise<unknown>,
  views: { device(record: DeviceRecord, viewer: Viewer): Promise<Device> },
  endReservations: (deviceId: string, by: string) => Promise<void>,
) {
  async function change(id: string, decide: Decide<DeviceRecord>): Promise<Device> {
    const device = await devices.update(id, decide);
    await withdrawOffers(id);
    return deviceView(device);
  }

  return {
    "devices/get": async ({ device_id }, operator) =>
      views.device(await devices.get(device_id, (device) => canSee(operator, device)), operator),
    "devices/resolve": async ({ reference }, operator) =>
      views.device(await resolveDevice(hosts, devices, reference, operator), operator),
    "devices/quarantine": ({ device_id, reason }, operator) =>
      change(device_id, (device) => {
        if (device.state.admission === "retired")
          throw new MusterError("conflict", "The device is retired. Restore it first.");
        const why = askedBy(operator, reason);
        const mayReword = reason !== undefined && operator.role === "admin";
        return quarantine(device, why, false) ?? (mayReword ? rewordQuarantine(device, why) : undefined);
      }),
    "devices/release": ({ device_id }, operator) =>
      change(device_id, (device) => ({
        ...changeAdmission(device, "release", askedBy(operator)),
        released_at: new Date(),
      })),
    "devices/retire": async ({ device_id }, operator) => {
      const retired = await change(device_id, (device) => changeAdmission(device, "retire", askedBy(operator)));
      await endReservations(device_id, operator.keyId);
      return retired;
    },
    "devices/restore": ({ device_id }, operator) =>
      change(device_id, (device) => {
        const restored = changeAdmission(device, "restore", askedBy(operator));
        return restored && { ...restored, replaced_by: undefined };
      }),
    "devices/replace": async ({ device_id: oldId, new_device_id: newId }, { keyId }) => {
      const replacement = await replaceDevice(devices, inheritance, { oldId, newId, by: keyId });
      await Promise.all([oldId, newId].map((id) => withdrawOffers(id)));
      await endReservations(oldId, keyId);
      return deviceView(replacement);
    },
    "devices/label": async (request, { keyId }) => {
      const { _id, host_id } = await devices.get(request.device_id);
      const labelled = await inheritance.withHost(host_id, (host) =>
        devices.update(_id, (device) => {
          const labels = changeOperatorLabels(device.operator_labels, device.labels, request);
          if (sameLabels(labels, device.operator_labels)) return undefined;
          const merged = deviceLabels(host, { ...device, operator_labels: labels });
          return {
            operator_labels: labels,
            ...merged,
            ...checkIfPoolChanged(device, merged),
            history: [historyNote(device.state.admission, "label", { cause: describeLabelChange(request), by: keyId })],
          };
        }),
      );
      await withdrawOffers(_id);
      return deviceView(labelled);
    },
  } satisfies Partial<Handlers<"controller", Operator>>;
}
