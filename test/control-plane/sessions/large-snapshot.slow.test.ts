import test from "ava";
import { limits } from "../../../schemas/limits.ts";
import { overWebSocket } from "../../support/callers.ts";
import { until } from "../../support/process.ts";
import { asController, board, hostWithDevice, times, watching } from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });

test("a snapshot larger than a subscriber may fall behind waits for it, and a stalled one is dropped", async (t) => {
  const bulky = (prefix) => Object.fromEntries(Array.from({ length: 64 }, (_, n) => [prefix + n, "x".repeat(256)]));
  const host = await hostWithDevice(server, { labels: bulky("own") }, { labels: bulky("token") });
  t.teardown(host.link.end);
  // Each device is over 32 KiB. Twice the limit leaves room for the kernel's buffers.
  const count = (2 * limits.unsentBytes) / (32 * 1024);
  await times(count - 1, (n) => host.link.call("devices/enroll", board(`${n}`)));
  const targets = [server, overWebSocket(server)];
  const slow = await Promise.all(targets.map((target) => asController(target)));
  for (const { client } of slow) {
    client.stream.pause();
    client.subscribe("muster/v1/fleet/#");
  }
  // This one starts later and gets it all, which is time enough for the others to have been flooded.
  await (await watching(server, "devices/+")).end();
  for (const { client, messages } of slow) {
    t.true(messages.length < count);
    client.stream.resume();
    await until(() => messages.at(-1)?.topic.endsWith("synced"));
    t.is(messages.filter(({ body }) => body.local_ref).length, count);
    client.stream.pause();
  }

  await server.admin.request("hosts/label", { host_id: host.host_id, set: { round: "2" } });
  for (const { client, closed } of slow) {
    client.stream.resume();
    await closed;
  }
});
