// Groups of devices on hosts that a test drives by hand.
import { until } from "./process.ts";
import { random } from "./raw-client.ts";
import { labOn, leaseOf } from "./raw-host.ts";

/** One test's devices, which have a label of their own. */
export function benchOn(t, server) {
  const lab = labOn(t, server);
  const selector = `bench=${random(4)}`;
  const ask = (operation, fields) => server.admin.request(operation, fields, { retryMs: 30_000 });
  const info = ({ task_id }) => ask("reservations/get", { task_id });
  const rolesOf = (terms: Record<string, string>) =>
    Object.fromEntries(Object.entries(terms).map(([role, more]) => [role, { selector: `${selector},${more}` }]));

  /** A host with a device for each set of labels. */
  async function host(...labelSets) {
    const device = { actions: [lab.action, "reserve"], labels: Object.fromEntries([selector.split("=")]) };
    const self = await lab.host({ count: labelSets.length, device });
    return Promise.all(
      labelSets.map(async (set, index) => {
        const id = self.ids[index];
        if (Object.keys(set).length > 0) await ask("devices/label", { device_id: id, set });
        const ready = (lease) => self.link.call("reservations/claim", { ...lease, wait_ms: 0 });
        return {
          id,
          host: self,
          ready,
          claim: (waitMs = 0) => self.claim(waitMs, id),
          start: () => self.start(id),
          finish: (lease, fields = { outcome: "cancelled" }) => self.link.call("result", { ...lease, ...fields }),
          /** Takes its member up, and sets the device up. */
          async hold() {
            const lease = leaseOf(await self.start(id));
            await ready(lease);
            return lease;
          },
        };
      }),
    );
  }

  return {
    ...lab,
    selector,
    ask,
    info,
    host,
    rolesOf,
    group: (terms, fields = {}) => ask("reservations/create", { roles: rolesOf(terms), for_ms: 600_000, ...fields }),
    becomes: (group, state) => until(() => info(group).then((now) => now.state === state && now)),
    /** Resolves with each role's device, once they are locked. */
    async devicesOf(group) {
      const { members } = await until(() => info(group).then((now) => now.members[0].device_id && now));
      return Object.fromEntries(members.map(({ role, device_id }) => [role, device_id]));
    },
    stored: ({ task_id }) => server.db.collection("tasks").findOne({ _id: task_id }),
  };
}
