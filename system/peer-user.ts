import { readFile } from "node:fs/promises";
import { type Socket, SocketAddress } from "node:net";
import { endianness } from "node:os";
import pLimit from "p-limit";

/** The kernel lists sockets a page at a time, and can skip one while others come and go. */
const READINGS = 3;
const ALL_UIDS = 2 ** 32 - 1;

const oneAtATime = pLimit(1);
let next: Promise<string> | undefined;

/** A kernel without IPv6, or without user namespaces, lacks their files. */
function readIfThere(path: string): Promise<string> {
  return readFile(path, "latin1").catch((error: NodeJS.ErrnoException) => {
    if (error.code === "ENOENT") return "";
    throw error;
  });
}

/** The TCP sockets of this network namespace, from a reading begun after this call. Callers that wait share one. */
function readTables(): Promise<string> {
  next ??= oneAtATime(async () => {
    next = undefined;
    return (await readFile("/proc/net/tcp", "latin1")) + (await readIfThere("/proc/net/tcp6"));
  });
  return next;
}

/** Without an IPv6 zone, and with a mapped IPv4 address in its usual form. */
function plain(address: string): string {
  return address.replace(/^::ffff:(?=.*\.)|%.*/g, "");
}

/** The tables give an address as 32-bit words in the machine's byte order. */
function addressIn(hex: string): string {
  const bytes = Buffer.from(hex, "hex");
  if (endianness() === "LE") bytes.swap32();
  if (bytes.length === 4) return bytes.join(".");
  const address = bytes.toString("hex").replace(/(.{4})(?=.)/g, "$1:");
  return plain(new SocketAddress({ address, family: "ipv6" }).address);
}

function portInHex(port: number): string {
  return port.toString(16).toUpperCase().padStart(4, "0");
}

/** In a user namespace, all the users that it does not map are listed under one uid. */
async function standsForOthers(uid: number): Promise<boolean> {
  if (uid !== Number((await readIfThere("/proc/sys/kernel/overflowuid")) || 65_534)) return false;
  const map = await readIfThere("/proc/self/uid_map");
  return map !== "" && Number(map.trim().split(/\s+/)[2]) !== ALL_UIDS;
}

/**
 * The uid that owns the other end of a TCP connection within this Linux machine. It is undefined if the kernel cannot
 * say, as when that end has been closed, and it rejects if the kernel's tables cannot be read.
 */
export async function peerUser(socket: Socket): Promise<number | undefined> {
  const { remoteAddress, remotePort, localAddress, localPort } = socket;
  if (!remoteAddress || !remotePort || !localAddress || !localPort) return undefined;
  // After the two ends come the state, the queues, the timer and the retransmits; then the uid, a count and the inode.
  const ends = `: (\\w+):${portInHex(remotePort)} (\\w+):${portInHex(localPort)}`;
  const row = new RegExp(`${ends}(?: \\S+){4} +(\\d+) +\\S+ (\\d+)`, "g");
  for (let reading = 0; reading < READINGS; reading++) {
    const rows = [...(await readTables()).matchAll(row)].filter(
      ([, from = "", to = ""]) => addressIn(from) === plain(remoteAddress) && addressIn(to) === plain(localAddress),
    );
    if (rows.length === 0) continue;
    // A socket that its process has closed has no inode, and is listed as root's whoever made it.
    const [uid, ...others] = new Set(rows.map(([, , , owner, inode]) => (inode === "0" ? undefined : Number(owner))));
    return uid === undefined || others.length > 0 || (await standsForOthers(uid)) ? undefined : uid;
  }
  return undefined;
}
