import type { Look } from "../discovery/usb-device.ts";
import type { Match } from "./schema.ts";

export function matches(match: Match, look: Look, usbPort: string): boolean {
  return (
    (match.vendor ?? look.vendor) === look.vendor &&
    (match.product ?? look.product) === look.product &&
    (match.serial ?? look.serial) === look.serial &&
    (match.kind ?? look.kind) === look.kind &&
    (match.usb_port === undefined || match.usb_port === usbPort || usbPort.endsWith(`-${match.usb_port}`))
  );
}
