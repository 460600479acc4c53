import { type Downtime, SWITCHED_OFF } from "../../schemas/entities/power.ts";
import type { RequestOf } from "../../schemas/operations/index.ts";
import { usbLabels } from "./device-spec.ts";
import type { ResolvedDevice } from "./resolve-devices.ts";

export type Description = RequestOf<"host", "devices/enroll">;

/** What the server is told of a device. It holds no tty name or bus number, so a replug leaves it as it was. */
export function describeDevice({ spec, parts }: ResolvedDevice, downtime?: Downtime): Description {
  const { localRef, name, driver, identity, labels } = spec;
  const usb = [...new Set(parts.flatMap(({ record }) => record ?? []))];
  const paths = parts.flatMap((part) => (part.spec.path ? [[part.name, part.spec.path]] : []));
  return {
    local_ref: localRef,
    name,
    driver: {
      type: driver,
      metadata: {
        ...(driver === "board" && { parts: parts.map((part) => part.name) }),
        ...(paths.length > 0 && { paths: Object.fromEntries(paths) }),
        ...(usb.length > 0 && { usb }),
        ...(downtime && { power: downtime }),
      },
    },
    labels: {
      ...(driver !== "board" && usb[0] && usbLabels(usb[0])),
      identity,
      ...labels,
      ...(downtime === "off" && { [SWITCHED_OFF]: "true" }),
    },
    services: Object.keys(spec.services),
  };
}
