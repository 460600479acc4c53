import { once } from "node:events";
import { connect, createServer, type Socket } from "node:net";
import { readsChangeStream } from "../support/mongo-relay.ts";
import { freePort } from "../support/process.ts";

/** While replies are being lost, one in this many is. */
const LOSS_ODDS = 6;

/**
 * Takes a SOCKS5 request, and resolves with its port. A replica set tells clients its members' own addresses, so only
 * a proxy can stand between one client and all of them.
 */
export async function socksPort(client: Socket) {
  await once(client, "data");
  client.write(Buffer.from([5, 0]));
  const [request] = await once(client, "data");
  client.write(Buffer.from([5, 0, 0, 1, 0, 0, 0, 0, 0, 0]));
  return request.readUInt16BE(request.length - 2);
}

/** Carries connections to the loopback port that `route` names. Each way to break them lasts until `heal`. */
export async function startRelay(rng, route: (client: Socket) => number | Promise<number>) {
  const links = new Set<{ dead: boolean; streaming: boolean; hello?: Buffer; cut(): void }>();
  let mode: "up" | "cut" | "silent" | "lossy" | "no change streams" = "up";
  let silenced = (_hello: Buffer): unknown => true;

  async function carry(client: Socket) {
    client.on("error", () => {});
    if (mode === "cut") return client.destroy();
    const sockets = [client];
    const link = {
      dead: false,
      hello: undefined,
      streaming: false,
      cut() {
        links.delete(link);
        for (const socket of sockets) socket.destroy();
      },
    };
    links.add(link);
    const port = await route(client);
    if (client.destroyed) return link.cut();
    const upstream = connect({ host: "127.0.0.1", port, noDelay: true }).on("error", () => {});
    sockets.push(upstream);
    client.on("data", (bytes) => {
      link.hello ??= bytes;
      link.streaming = readsChangeStream(bytes);
      link.dead ||= mode === "silent" && Boolean(silenced(link.hello));
      link.dead ||= link.streaming && mode === "no change streams";
      if (!link.dead) upstream.write(bytes);
    });
    upstream.on("data", (bytes) => {
      if (link.dead) return;
      if (mode !== "lossy" || rng.below(LOSS_ODDS) > 0) return client.write(bytes);
      relay.repliesLost++;
      link.cut();
    });
    client.on("close", () => link.dead || (links.delete(link) && upstream.end()));
    upstream.on("close", () => link.dead || (links.delete(link) && client.end()));
  }

  const port = await freePort();
  const listener = createServer({ noDelay: true }, (client) => carry(client).catch(() => client.destroy()));
  await once(listener.listen(port, "127.0.0.1"), "listening");

  const relay = {
    port,
    repliesLost: 0,
    /** Both ends see their connections close, and new ones are refused. */
    cut() {
      mode = "cut";
      for (const link of links) link.cut();
    },
    /** About half of the connections close, and can be made again at once. */
    cutSome() {
      for (const link of links) if (rng.below(2) === 0) link.cut();
    },
    /** MongoDB's change streams get no answer. All other reads and writes go through. */
    blockChangeStreams() {
      mode = "no change streams";
      for (const link of links) link.dead ||= link.streaming;
    },
    /**
     * Nothing crosses, and neither end learns when the other closes. These links stay dead after `heal`. `fits` picks
     * them by their client's first message.
     */
    silence(fits: typeof silenced = () => true) {
      [mode, silenced] = ["silent", fits];
      for (const link of links) link.dead ||= Boolean(link.hello && fits(link.hello));
    },
    /** Requests arrive, and some replies are swallowed. A stream cannot go on past a gap, so its link is then cut. */
    loseReplies() {
      mode = "lossy";
    },
    heal() {
      mode = "up";
    },
    /** The same, and both ends of each dead link see it close. */
    healAndReset() {
      mode = "up";
      for (const link of links) if (link.dead) link.cut();
    },
    close() {
      listener.close();
      relay.cut();
    },
  };
  return relay;
}
