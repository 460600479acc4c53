import { Duplex } from "node:stream";
import test from "ava";
import { generate, parser } from "mqtt-packet";
import { MqttLink } from "../../../client/transport/mqtt-link.ts";

/** A link to a peer that accepts the login, and sends whatever `answer` returns for each later packet. */
function linkTo(t, answer, keepalive = 0) {
  const packets = parser().on("packet", (packet) => {
    const reply = packet.cmd === "connect" ? { cmd: "connack", returnCode: 0 } : answer(packet);
    if (reply) stream.push(Buffer.isBuffer(reply) ? reply : generate(reply));
  });
  const stream = new Duplex({
    read() {},
    write(chunk, _, done) {
      packets.parse(chunk);
      done();
    },
  });
  t.teardown(() => stream.destroy());
  const events = { message() {}, failed: undefined };
  const failure = new Promise((resolve) => (events.failed = resolve));
  return { link: new MqttLink(stream, { clientId: "test", keepalive }, events), failure };
}

test("a quiet link pings for as long as it is answered, and fails at the first ping that is not", async (t) => {
  let pings = 0;
  const { failure } = linkTo(t, ({ cmd }) => cmd === "pingreq" && ++pings <= 3 && { cmd: "pingresp" }, 1);
  t.like(await failure, { message: "no answer to a ping" });
  t.is(pings, 4);
});

test("a subscription fails if any of its filters is refused", async (t) => {
  const { link } = linkTo(t, ({ messageId, subscriptions }) => ({
    cmd: "suback",
    messageId,
    granted: subscriptions.map(({ topic }) => (topic === "secret" ? 128 : 0)),
  }));
  await link.accepted;
  const [refused, granted] = [link.subscribe(["open", "secret"]), link.subscribe(["open"])];
  await t.throwsAsync(refused, { message: /refused a subscription/ });
  await t.notThrowsAsync(granted);
});

test("a malformed packet fails the link", async (t) => {
  const { link, failure } = linkTo(t, () => Buffer.from([0xd7, 0]));
  await link.accepted;
  link.ping();
  t.regex((await failure).message, /Invalid header/);
});
