import { allocate, cFunction } from "../../system/libc.ts";
import type { Call } from "./native-thread.ts";
import { textOf } from "./try-read.ts";

const CAPABILITY_VERSION = 0x20080522;
const PR_CAP_AMBIENT = 47;
const PR_CAP_AMBIENT_LOWER = 3;
/** SYS_CHROOT and SYS_ADMIN, which it takes to make a mount namespace and to enter it. */
const FOR_MOUNTS = [18, 21];
/** CHOWN, DAC_OVERRIDE, FOWNER and NET_BIND_SERVICE: `tar` and a TFTP server need them, and Landlock still applies. */
export const KEPT_CAPABILITIES = (1n << 0n) | (1n << 1n) | (1n << 3n) | (1n << 10n);

/** The hexadecimal fields of a process's status. One that is missing is 0. */
export function statusOf(pid: number | "self"): (field: string) => bigint {
  const status = textOf(`/proc/${pid}/status`);
  return (field) => BigInt(`0x${new RegExp(`^${field}:\\s(\\w+)`, "m").exec(status)?.[1] ?? 0}`);
}

/** True of root, and of the service, which has these capabilities inside a user namespace of its own. */
export function mayMount(): boolean {
  const effective = statusOf("self")("CapEff");
  return FOR_MOUNTS.every((capability) => effective & (1n << BigInt(capability)));
}

/** The agent keeps them. Without this, the service would hand them to every process that it starts. */
export function withholdMountCapabilities(): void {
  if (process.platform !== "linux") return;
  const prctl = cFunction("int prctl(int, long, long, long, long)");
  for (const capability of FOR_MOUNTS) prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_LOWER, capability, 0, 0);
}

/** With no new privileges, not even root regains a capability at exec. */
export function dropCapabilities(permitted: bigint): Call {
  const [header, sets] = [allocate(8), allocate(24)];
  header.writeUInt32LE(CAPABILITY_VERSION);
  for (const offset of [0, 4]) sets.writeUInt32LE(Number(permitted & KEPT_CAPABILITIES), offset);
  return ["capset", header, sets];
}
