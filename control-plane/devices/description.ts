import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { DeviceDescription } from "../model/device.ts";
import { sameLabels, selfAssigned } from "../model/labels.ts";
import { digestOf } from "../storage/ids.ts";

export type DeviceEnrollment = ValidRequest<"host", "devices/enroll">;

export function descriptionOf(enrollment: DeviceEnrollment): DeviceDescription {
  const { local_ref, name, driver, actions, recovery_actions = [], services, signatures, labels } = enrollment;
  const json = signatures && JSON.stringify(signatures);
  const distinct = [...new Set(actions)];
  return {
    name: name ?? local_ref,
    driver: { type: driver.type, metadata: driver.metadata && JSON.stringify(driver.metadata) },
    actions: distinct,
    recovery_actions: distinct.filter((action) => recovery_actions.includes(action)),
    services: services?.length ? [...new Set(services)] : undefined,
    signatures: json === undefined ? undefined : { digest: digestOf(json), json },
    reservation_limit_ms: enrollment.reservation_limit_ms,
    own_labels: selfAssigned(labels),
  };
}

export function sameDescription(one: DeviceDescription, other: DeviceDescription): boolean {
  return (
    one.name === other.name &&
    one.driver.type === other.driver.type &&
    one.driver.metadata === other.driver.metadata &&
    one.actions.join() === other.actions.join() &&
    one.recovery_actions.join() === other.recovery_actions.join() &&
    one.services?.join() === other.services?.join() &&
    one.signatures?.digest === other.signatures?.digest &&
    one.reservation_limit_ms === other.reservation_limit_ms &&
    sameLabels(one.own_labels, other.own_labels)
  );
}
