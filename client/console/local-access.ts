import { lookup } from "node:dns/promises";
import { BlockList, type Socket } from "node:net";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { peerUser } from "../../system/peer-user.ts";

const SHARE = "To let in whoever can reach the port, give --share (in the library, `share: true`).";

const loopback = new BlockList();
loopback.addSubnet("127.0.0.0", 8);
loopback.addAddress("::1", "ipv6");

/** The address to listen on. Users of other machines cannot be told apart, so only a shared port may face them. */
export async function addressToBind(host: string, share: boolean | undefined): Promise<string> {
  const { address, family } = await lookup(host.replace(/^\[|\]$/g, "") || "::").catch((error: unknown) => {
    throw new Problem(`Cannot listen on ${host} (${messageOf(error)}). Give an address of this machine.`);
  });
  if (share || loopback.check(address, family === 6 ? "ipv6" : "ipv4")) return address;
  throw new Problem(`Other machines could reach the device at ${address}, with no password. Use 127.0.0.1. ${SHARE}`);
}

/** Rejects unless the client is known to be this process's user. */
export async function requireSameUser(client: Socket): Promise<void> {
  const refusal = (why: string): Problem => new Problem(`A client was refused, since ${why}. ${SHARE}`);
  if (process.platform !== "linux") throw refusal("only Linux can say which user a connection is from");
  const uid = await peerUser(client).catch((error: NodeJS.ErrnoException) => {
    throw error.syscall ? refusal(`its user cannot be looked up (${error.message})`) : error;
  });
  if (uid === undefined)
    throw refusal("its user is unknown. A client that closes as soon as it has written should wait for an answer");
  if (uid !== process.geteuid?.()) throw refusal(`it belongs to another user (uid ${uid})`);
}
