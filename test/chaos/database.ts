// A replica set whose members each have a disk of their own, and reach each other through relays.
import { startReplicaSet } from "../support/replica-set.ts";
import { newDisk } from "./disk.ts";
import { startRelay } from "./relay.ts";

/** With test commands on, a member gives its own `NAME:PORT` in the first message of each connection. */
const senderOf = (hello: Buffer) => /hostInfo\0.{4}[^\0]*:(\d+)\0/s.exec(hello.toString("latin1"))?.[1];

export async function startDatabase() {
  const [disks, relays] = [new Map(), new Map()];
  const set = await startReplicaSet({
    members: 3,
    electionMs: 2000,
    args: ["--setParameter", "enableTestCommands=1"],
    folderFor: (port) => disks.set(port, newDisk()).get(port).path,
    publish: async (port) => relays.set(port, await startRelay(undefined, () => port)).get(port).port,
  });
  return {
    ...set,
    diskOf: ({ port }) => disks.get(port),
    /** For the port that the set lists for a member, the member's own. */
    directPort: (listed: number) => [...relays].find(([, relay]) => relay.port === listed)[0],
    /** The member and the others hear nothing of each other. Clients still reach them all. */
    isolate(member) {
      for (const [port, relay] of relays)
        relay.silence((hello) => senderOf(hello) && (port === member.port || senderOf(hello) === `${member.port}`));
    },
    reconnect() {
      for (const relay of relays.values()) relay.healAndReset();
    },
    async stop() {
      await set.stop();
      for (const relay of relays.values()) relay.close();
    },
  };
}
