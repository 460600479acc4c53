// Hosts and tasks as an outside program would drive them, with stock MQTT.js and HTTP.
import { createHash } from "node:crypto";
import { until } from "./process.ts";
import { asHost, board, enrollHost, random, ready, registerHost, times } from "./raw-client.ts";
import { apart, hostServerCaughtUp } from "./replication.ts";

export const leaseOf = ({ task_id, lease_id }) => ({ task_id, lease_id });
export const sha256Of = (content) => createHash("sha256").update(content).digest("hex");
export const digestOf = (content) => ({ sha256: sha256Of(content), size: Buffer.byteLength(content) });
export const part = (text, stream = "stdout") => ({ stream, data: Buffer.from(text).toString("base64") });

/** One test's corner of a server. Its action has a name of its own, so tests that share a server never share work. */
export function labOn(t, server) {
  const action = `act-${random(4)}`;
  const get = ({ task_id }) => server.admin.request("tasks/get", { task_id });

  /** A connected host whose devices are online and have the action. */
  async function host({ count = 1, device = {}, terms = {}, pending = false } = {}) {
    const identity = await (pending ? registerHost(server) : enrollHost(server, {}, terms));
    const self = {
      ...identity,
      link: undefined,
      ids: [],
      async connect() {
        const link = await asHost(server, identity);
        t.teardown(link.end);
        self.link = link;
        await link.call("heartbeat", ready(...self.ids));
      },
      async claim(wait_ms = 0, device_id = self.ids[0]) {
        if (wait_ms === 0 && apart(server)) await hostServerCaughtUp(server);
        return (await self.link.call("claim", { device_id, wait_ms })).assignment;
      },
      /** Claims and takes up the offer. Resolves with the lease. */
      async start(device_id = self.ids[0]) {
        await hostServerCaughtUp(server);
        const lease = leaseOf(await self.claim(60_000, device_id));
        await self.link.call("renew", lease);
        return lease;
      },
      finish: (lease, fields = {}) => self.link.ask("result", { ...lease, outcome: "succeeded", ...fields }),
      /** Runs the next task to its end, and resolves with its id. */
      async work(fields = {}) {
        const lease = await self.start();
        await self.link.call("result", { ...lease, outcome: "succeeded", ...fields });
        return lease.task_id;
      },
    };
    await self.connect();
    const enroll = (index) => self.link.call("devices/enroll", board(`usb-${index}`, { actions: [action], ...device }));
    self.ids = (await times(count, enroll)).map(({ device_id }) => device_id);
    await self.link.call("heartbeat", ready(...self.ids));
    return self;
  }

  return {
    action,
    host,
    get,
    submit: (fields = {}) =>
      server.admin.request("tasks/submit", { action, ...(!fields.device_id && { selector: "" }), ...fields }),
    cancel: ({ task_id }) => server.admin.request("tasks/cancel", { task_id }),
    reaches: (task, state, timeoutMs?) =>
      until(() => get(task).then((now) => now.state === state && now), `${task.task_id} to be ${state}`, timeoutMs),
  };
}

/** An HTTP request by a host, or else by the admin. */
export function http(server, method, path, { as, body } = {}) {
  const { key_id, secret } = server.admin.profile;
  const authorization = `Bearer ${as?.host_id ?? key_id}.${as?.secret ?? secret}`;
  return fetch(`http://127.0.0.1:${server.httpPort}${path}`, { method, body, headers: { authorization } });
}

/** Uploads an input as the admin, or with a lease an output as its host. */
export async function upload(server, body, as?, lease?) {
  const path = `/v1${lease ? `/tasks/${lease.task_id}` : ""}/files/${sha256Of(body)}`;
  const response = await http(server, "PUT", path, { as, body });
  if (!response.ok) throw new Error(`${path}: ${await response.text()}`);
  return digestOf(body);
}

export async function logOf(server, { task_id }, options = {}) {
  const pieces = [];
  for await (const { data } of server.admin.logs(task_id, options)) pieces.push(data);
  return Buffer.concat(pieces).toString();
}
