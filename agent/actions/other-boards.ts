import type { Action } from "../config/device-actions.ts";
import type { Device } from "../devices/device.ts";
import { thisPlatform } from "../discovery/platform.ts";
import { type Part, type ResolvedPart, underDevRoot } from "../discovery/resolve-devices.ts";
import type { OtherBoards } from "../process/board-files.ts";

/** Tools update the firmware of these vendors' probes unasked, or load it at each use: SEGGER, TI and Altera. */
const SELF_UPDATING = ["1366", "0451", "09fb"];
const DEVICE_FILE = /(?<![\w./-])\/dev\/[\w.:+/-]+/g;

/** Each action does this for every other board, and `flatMap` takes several times as long as a loop. */
function filesByKind(parts: Part[]): Pick<OtherBoards, "ports" | "usbNodes"> {
  const [ports, usbNodes]: [string[], string[]] = [[], []];
  for (const part of parts) {
    for (const { path } of part.ports) if (path) ports.push(path);
    ports.push(...(part.usb?.hidraw ?? []));
    if (part.usb?.node) usbNodes.push(part.usb.node);
  }
  return { ports, usbNodes };
}

export function filesOf(parts: Part[]): string[] {
  const { ports, usbNodes } = filesByKind(parts);
  return [...ports, ...usbNodes];
}

/** An adapter or a probe stays on the bus whatever its board does. A board with native USB does not. */
function newFilesOf({ present, usb, record }: ResolvedPart): OtherBoards["newFiles"] {
  if (!present || record?.other_looks.length) return "any";
  if (!usb) return "none";
  if (usb.kind === "probe") return SELF_UPDATING.includes(usb.vendor) ? "usb" : "none";
  return usb.kind === "serial" ? "none" : "any";
}

/**
 * The files that an action may not open: those of the host's other devices that tasks can lease. A recovery command,
 * like a hook, gets them all, since it may switch a relay that has been enrolled.
 */
export function otherBoardsOf(device: Device, action: Action): OtherBoards | undefined {
  if (action.recovery && action.run) return undefined;
  const others = device.neighbours.filter(({ actions }) => actions.byName.size > 0);
  const theirs = filesByKind(others.flatMap(({ resolved }) => resolved.parts));
  if (theirs.ports.length + theirs.usbNodes.length === 0) return undefined;
  const { parts } = device.resolved;
  const words = [...(action.run ?? []), ...Object.values(action.env ?? {})];
  const named = words.flatMap((word) => word.match(DEVICE_FILE) ?? []);
  const guesses = parts.filter(({ spec }) => !spec.shared).map(newFilesOf);
  const guess = (["any", "usb"] as const).find((kind) => guesses.includes(kind)) ?? "none";
  const switchesPower = words.some((word) => /\{(\w+\.)?hub\}/.test(word));
  const declared = action.reenumerates ?? (switchesPower || undefined);
  return {
    ...theirs,
    except: [...filesOf(parts), ...named.map((path) => underDevRoot(path, thisPlatform().devRoot))],
    newFiles: declared === undefined ? guess : declared ? "any" : "none",
  };
}
