import { z } from "zod";
import type { Device } from "../../schemas/entities/fleet.ts";
import { usbKinds } from "../config/schema.ts";

const usbIds = z.object({
  vendor: z.string(),
  product: z.string(),
  serial: z.string().optional(),
  kind: z.enum(usbKinds),
});

/** What the agent remembers of one physical USB device. Nothing in it changes at a replug into the same socket. */
export const knownUsb = z.object({
  /** Chosen at first sight and never changed, though the facts that it spells out may be. */
  ref: z.string(),
  ...usbIds.shape,
  vendor_name: z.string().optional(),
  product_name: z.string().optional(),
  /** Its bootloader and other firmware, most recently learnt first. */
  other_looks: z.array(usbIds),
  /** The id of every serial port that it has had. */
  ports: z.array(z.string()),
  /** The socket where it was last seen. */
  usb_port: z.string(),
  /** Of the devices last seen in one socket, the one with the highest turn was there last. */
  turn: z.int(),
  /** Its serial number does not tell it from others, so its socket does. */
  tied: z.boolean(),
  revision: z.int(),
});

export type KnownUsb = z.infer<typeof knownUsb>;

const metadata = z.object({ usb: z.array(knownUsb) });

/**
 * What to start from, given the server's list of this host's devices. The server decides which devices exist, since
 * the cache may be stale or another host's. The cache adds only what was learnt of them while the server was away.
 */
export function restoreKnownUsb(enrolled: Pick<Device, "driver">[], cached: KnownUsb[]): KnownUsb[] {
  const newest = new Map<string, KnownUsb>();
  for (const record of enrolled.flatMap(({ driver }) => metadata.safeParse(driver.metadata).data?.usb ?? [])) {
    if (record.revision > (newest.get(record.ref)?.revision ?? 0)) newest.set(record.ref, record);
  }
  for (const record of cached) {
    if (record.revision > (newest.get(record.ref)?.revision ?? Infinity)) newest.set(record.ref, record);
  }
  return [...newest.values()];
}
