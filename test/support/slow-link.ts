import { once } from "node:events";
import { connect, createServer } from "node:net";
import { Transform } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";

const ADDRESS = "127.0.0.2";
const PACKET_BYTES = 4096;

/** One direction of a link. Its connections take turns, a packet at a time. */
function direction(link) {
  let freeAt = 0;
  return () =>
    new Transform({
      async transform(data, _, done) {
        for (let start = 0; start < data.length; start += PACKET_BYTES) {
          const packet = data.subarray(start, start + PACKET_BYTES);
          const now = performance.now();
          freeAt = Math.max(freeAt, now - 5) + (packet.length * 8000) / link.bitsPerSecond;
          if (freeAt > now + 1) await sleep(freeAt - now);
          this.push(packet);
        }
        done();
      },
    });
}

/** The server's two ports at another loopback address, behind one link whose speed can be changed. */
export async function startSlowLink(t, server, bitsPerSecond = 1e6) {
  const sockets = new Set();
  const link = {
    bitsPerSecond,
    /** Connections to the HTTP port are refused while this is set. */
    filesBlocked: false,
    refused: 0,
    join: (joinString) => joinString.replace(/\/\/[^/]+/, `//${ADDRESS}:${server.port}`),
  };
  const [up, down] = [direction(link), direction(link)];
  for (const port of [server.port, server.httpPort]) {
    const listener = createServer((near) => {
      if (link.filesBlocked && port === server.httpPort && ++link.refused) return void near.destroy();
      const far = connect(port, "127.0.0.1");
      for (const [from, shaper, to] of [
        [near, up(), far],
        [far, down(), near],
      ]) {
        sockets.add(from.setNoDelay(true).on("error", () => to.destroy()));
        from.pipe(shaper).pipe(to);
      }
    }).listen(port, ADDRESS);
    await once(listener, "listening");
    t.teardown(async () => {
      for (const socket of sockets) socket.destroy();
      await once(listener.close(), "close");
    });
  }
  return link;
}
