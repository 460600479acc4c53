import "reflect-metadata";
import { createHash, KeyObject, webcrypto } from "node:crypto";
import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { connect, createSecureContext, TLSSocket } from "node:tls";
import * as x509 from "@peculiar/x509";
import { generate, type Packet, parser } from "mqtt-packet";
import { formatJoinString } from "../../schemas/protocol/join-string.ts";
import { SERVER_NAME } from "../../schemas/protocol/tls.ts";
import { scopePrefix } from "../../schemas/protocol/topics.ts";

const P256 = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };

/** A server's certificate, followed by the new CA that signed it, which agents can pin. */
async function makeCertificate() {
  const newKeys = () => webcrypto.subtle.generateKey(P256, true, ["sign", "verify"]);
  const [caKeys, keys] = [await newKeys(), await newKeys()];
  const terms = { signingAlgorithm: P256, notBefore: new Date(Date.now() - 60_000) };
  const ca = await x509.X509CertificateGenerator.createSelfSigned({
    ...terms,
    name: "CN=Proxy CA",
    keys: caKeys,
    extensions: [new x509.BasicConstraintsExtension(true, 0, true)],
  });
  const certificate = await x509.X509CertificateGenerator.create({
    ...terms,
    subject: `CN=${SERVER_NAME}`,
    issuer: ca.subject,
    publicKey: keys.publicKey,
    signingKey: caKeys.privateKey,
    extensions: [
      new x509.SubjectAlternativeNameExtension([{ type: "dns", value: SERVER_NAME }]),
      new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
    ],
  });
  return {
    cert: `${certificate.toString("pem")}\n${ca.toString("pem")}`,
    key: KeyObject.from(keys.privateKey).export({ type: "pkcs8", format: "pem" }),
    fingerprint: createHash("sha256").update(new Uint8Array(ca.rawData)).digest("hex"),
  };
}

/** A TLS `handshake`, an MQTT packet by its type (`connect`), a request (`enroll`) or its answer (`enroll reply`). */
export interface Step {
  name: string;
  // biome-ignore lint/suspicious/noExplicitAny: whatever JSON crossed the wire
  body?: any;
}

type Rule = (step: Step, index: number) => boolean;

/**
 * Stands on loopback between an agent and a real server, as a server with a CA of its own. It sees each step of their
 * talk, and can stop the talk at any of them.
 */
export async function startProxy(server: { url: string; ca: string }) {
  const { fingerprint, ...certificate } = await makeCertificate();
  let secureContext = createSecureContext(certificate);
  const steps: Step[] = [];
  const sockets = new Set<Socket>();
  const links = new Set<{ agent: TLSSocket; dead: boolean; hostId?: string }>();
  let trap: { rule: Rule; sprung(release: () => void): void } | undefined;
  let answerer: (step: Step) => object | undefined = () => undefined;

  function track<S extends Socket>(socket: S): S {
    sockets.add(socket);
    socket.setNoDelay(true);
    return socket.on("error", () => {}).on("close", () => sockets.delete(socket));
  }

  function accept(socket: Socket) {
    let held: (() => void)[] | undefined;
    function pass(step: Step, forward: () => void) {
      if (held) return void held.push(() => pass(step, forward));
      if (!trap?.rule(step, steps.length)) {
        steps.push(step);
        return forward();
      }
      held = [];
      const { sprung } = trap;
      trap = undefined;
      sprung(() => {
        const waiting = held ?? [];
        held = undefined;
        pass(step, forward);
        for (const resume of waiting) resume();
      });
    }
    pass({ name: "handshake" }, () => relay(track(new TLSSocket(socket, { isServer: true, secureContext })), pass));
  }

  function relay(agent: TLSSocket, pass: (step: Step, forward: () => void) => void) {
    const { hostname, port } = new URL(server.url);
    const upstream = track(connect({ host: hostname, port: Number(port), ca: server.ca, servername: SERVER_NAME }));
    const link = { agent, dead: false, hostId: undefined as string | undefined };
    const operations = new Map<string, string>();
    links.add(link);
    agent.on("close", () => links.delete(link));

    function describe(packet: Packet): Step {
      if (packet.cmd === "connect") {
        link.hostId = packet.username?.split("/")[0];
        return { name: "connect", body: { username: link.hostId } };
      }
      if (packet.cmd !== "publish") return { name: packet.cmd };
      const body = JSON.parse(packet.payload.toString());
      const name = packet.topic.split("/").slice(4).join("/");
      if (name === "reply") return { name: `${operations.get(body.request_id)} reply`, body };
      operations.set(body.request_id, name);
      return { name, body };
    }

    for (const [from, to] of [
      [agent, upstream],
      [upstream, agent],
    ]) {
      const packets = parser().on("packet", (packet) => {
        const step = describe(packet);
        pass(step, () => {
          const answer = from === agent && packet.cmd === "publish" && answerer(step);
          if (!answer) return void to.write(generate(packet));
          const topic = `${packet.topic.split("/", 4).join("/")}/reply`;
          publish(agent, topic, { request_id: step.body.request_id, ...answer });
        });
      });
      from.on("data", (bytes) => link.dead || packets.parse(bytes));
      from.on("close", () => link.dead || to.end());
    }
  }

  function publish(agent: TLSSocket, topic: string, message: object) {
    agent.write(
      generate({ cmd: "publish", topic, payload: JSON.stringify(message), qos: 0, dup: false, retain: false }),
    );
  }

  const listener = createServer((socket) => accept(track(socket))).listen(0, "127.0.0.1");
  await once(listener, "listening");
  const url = `mqtts://127.0.0.1:${(listener.address() as AddressInfo).port}`;

  return {
    url,
    /** Every step that has been let through, over all connections. */
    steps,
    named: (name: string) => steps.filter((step) => step.name === name),
    join: (token?: string) => formatJoinString({ urls: [url], fingerprint, token }),
    /** Holds back the next step that fits, and all after it on that connection. Resolves with the way to let go. */
    holdAt(at: string | number) {
      const rule: Rule = (step, index) => step.name === at || index === at;
      return new Promise<() => void>((sprung) => {
        trap = { rule, sprung };
      });
    },
    /** Where the function returns a reply, the agent gets that and the server never sees the request. */
    answer(reply: typeof answerer) {
      answerer = reply;
    },
    push(event: object) {
      for (const { agent, hostId } of links) if (hostId) publish(agent, `${scopePrefix("host", hostId)}event`, event);
    },
    /** The open connections go silent both ways, and neither end learns when the other closes. New ones work. */
    cutLinks() {
      for (const link of links) link.dead = true;
    },
    /** From now on it is another server at the same address. */
    async changeCertificate() {
      secureContext = createSecureContext(await makeCertificate());
    },
    close() {
      listener.close();
      for (const socket of sockets) socket.destroy();
    },
  };
}
