import { randomInt } from "node:crypto";
import { once } from "node:events";
import { connect, createServer, type Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

export const SLOW = { roundTripMs: 300, bitsPerSecond: 1e6 };

const SMALLEST_PACKET_BYTES = 1460;
/** Timers are no finer than this, so a fast link sends this much time's worth as one packet. */
const TICK_MS = 5;
/** A sender's window: the most that is on its way at once. */
const WINDOW_BYTES = 6 * 2 ** 20;

export const newLoopbackAddress = () => `127.${randomInt(1, 255)}.${randomInt(256)}.${randomInt(1, 255)}`;

/**
 * A network link with a delay and a speed, both of which can be changed. All its connections share the speed in each
 * direction, a packet at a time, and a new connection takes a round trip, as TCP's handshake does.
 */
export function newLink({ roundTripMs = 0, bitsPerSecond = Infinity } = {}) {
  const listeners = [];
  const flows = new Set<{ forgotten: boolean; sockets: Socket[] }>();
  const freeAt = { up: 0, down: 0 };

  async function carry(flow, direction: "up" | "down", from: Socket, to: Socket) {
    let [inFlight, delivered] = [0, Promise.resolve()];
    function deliver(arrive: () => unknown) {
      const dueAt = performance.now() + link.roundTripMs / 2;
      delivered = delivered.then(async () => {
        if (dueAt > performance.now() + 1) await sleep(dueAt - performance.now());
        if (!flow.forgotten) await arrive();
      });
    }
    async function send(packet: Buffer) {
      const now = performance.now();
      freeAt[direction] = Math.max(freeAt[direction], now - 4 * TICK_MS) + (packet.length * 8000) / link.bitsPerSecond;
      if (freeAt[direction] > now + 1) await sleep(freeAt[direction] - now);
      if (flow.forgotten || to.destroyed) return;
      link.bytes[direction] += packet.length;
      inFlight += packet.length;
      deliver(async () => {
        if (!to.write(packet)) await new Promise((flushed) => to.write("", flushed));
        inFlight -= packet.length;
      });
      if (inFlight > (link.roundTripMs > 0 ? WINDOW_BYTES : 0)) await delivered;
    }
    try {
      for await (const data of from.iterator({ destroyOnReturn: false })) {
        for (let start = 0; start < data.length && !flow.forgotten && !to.destroyed; ) {
          const size = Math.max(SMALLEST_PACKET_BYTES, Math.floor((link.bitsPerSecond * TICK_MS) / 8000));
          await send(data.subarray(start, start + size));
          start += size;
        }
        // Nothing is acknowledged any more, so the sender's buffers fill.
        if (flow.forgotten) return;
        if (to.destroyed) return void from.destroy();
      }
      deliver(() => to.end());
    } catch {
      deliver(() => to.destroy());
    }
  }

  async function accept(near: Socket, target) {
    near.on("error", () => {});
    if (link.refuses(target.port)) {
      link.refused++;
      return void near.destroy();
    }
    link.connections++;
    const flow = { forgotten: false, sockets: [near] };
    flows.add(flow);
    if (link.roundTripMs > 0) await sleep(link.roundTripMs);
    if (near.destroyed) return void flows.delete(flow);
    const far = connect({ ...target, noDelay: true, allowHalfOpen: true }).on("error", () => {});
    flow.sockets.push(far);
    for (const socket of flow.sockets)
      socket.on("close", () => flow.sockets.every(({ destroyed }) => destroyed) && flows.delete(flow));
    await Promise.all([carry(flow, "up", near, far), carry(flow, "down", far, near)]);
  }

  const link = {
    roundTripMs,
    bitsPerSecond,
    /** What has crossed, TLS included. `up` is from the side that connected. */
    bytes: { up: 0, down: 0 },
    connections: 0,
    refused: 0,
    /** Replace it to have new connections to some ports of the far end closed at once. */
    refuses: (_port: number) => false,

    /** Carries what arrives at `host` and `port` to `target`. Resolves with the port. */
    async listen(target: { host: string; port: number }, { host = "127.0.0.1", port = 0 } = {}) {
      const listener = createServer({ noDelay: true, allowHalfOpen: true }, (near) => accept(near, target));
      listeners.push(listener);
      await once(listener.listen(port, host), "listening");
      return listener.address().port;
    },
    /** Both ends of each connection see it close, and what was on its way is lost. New connections work. */
    cut() {
      for (const { sockets } of flows) for (const socket of sockets) socket.destroy();
      flows.clear();
    },
    /** As when a NAT loses its table: nothing more crosses the open connections, not even a close. New ones work. */
    forgetFlows() {
      for (const flow of flows) flow.forgotten = true;
    },
    close() {
      for (const listener of listeners) listener.close();
      link.cut();
    },
  };
  return link;
}

/**
 * The server's two ports behind a link, at a loopback address of their own. A client can find its way around the link
 * unless the server advertises an address that leads nowhere, as with `--advertise 127.0.0.1:1`.
 */
export async function startShapedLink(t, server, shape = {}) {
  const link = newLink(shape);
  const address = newLoopbackAddress();
  t.teardown(link.close);
  for (const port of [server.port, server.httpPort])
    await link.listen({ host: "127.0.0.1", port }, { host: address, port });
  return Object.assign(link, {
    address,
    /** The join string, and the profile, that lead through the link. */
    join: (joinString) => joinString.replace(/\/\/[^/]+/, `//${address}:${server.port}`),
    profile: (profile = server.admin.profile) => ({ ...profile, urls: [`mqtts://${address}:${server.port}`] }),
  });
}
