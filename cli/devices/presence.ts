import type { Device } from "../../client/index.ts";

export function describeDevicePresence({ online, fault }: Device): string {
  if (fault) return "fault";
  return online ? "online" : "offline";
}
