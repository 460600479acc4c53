import { z } from "zod";
import type { Device } from "../../schemas/entities/fleet.ts";
import { usbKinds } from "../config/schema.ts";

const usbIds = z.object({
  vendor: z.string(),
  product: z.string(),
  serial: z.string().optional(),
  kind: z.enum(usbKinds),
});

/** What is stored of one physical USB device, on disk and on the server. A replug in one socket changes none of it. */
export const knownUsb = z.object({
  /** Built from its ids when it is first seen, and never changed, even if they do. */
  ref: z.string(),
  ...usbIds.shape,
  vendor_name: z.string().optional(),
  product_name: z.string().optional(),
  /** The USB ids of its bootloader and other firmware, newest first. */
  other_looks: z.array(usbIds),
  /** The id of every serial port that it has had. */
  ports: z.array(z.string()),
  /** The socket where it was last seen. */
  usb_port: z.string(),
  /** A sequence number: of the devices last seen in one socket, the highest was there last. */
  turn: z.int(),
  /** Whether it is identified by its socket, because its serial number is not unique. */
  tied: z.boolean(),
  revision: z.int(),
});

export type KnownUsb = z.infer<typeof knownUsb>;

const metadata = z.object({ usb: z.array(knownUsb) });

/**
 * Merges the server's list of this host's devices with the cache. The server decides which devices exist, since
 * the cache may be stale or another host's. The cache adds only newer revisions, made while the server was away.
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
