import assert from "node:assert/strict";
import { Agent, request } from "node:https";
import { json } from "node:stream/consumers";
import { formatBearer, operationPath } from "../../../schemas/protocol/http.ts";
import { SERVER_NAME } from "../../../schemas/protocol/tls.ts";
import type { Scenario } from "../harness/bench.ts";
import { timed, warmMedianOf } from "../harness/meter.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import type { Scope } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { newFleet } from "../load/fleet.ts";
import { ACTION } from "../load/host.ts";
import { openController } from "../load/worker-pool.ts";

const AT_ONCE = 100;

/** Node's own HTTPS client, on connections that it keeps. */
function overHttp({ admin, httpPort: port }: Muster, scope: Scope) {
  const { ca, key_id: id, secret } = admin.profile;
  const agent = new Agent({ keepAlive: true, ca, servername: SERVER_NAME });
  scope.defer(() => agent.destroy());
  const options = {
    agent,
    host: "127.0.0.1",
    port,
    method: "POST",
    headers: { authorization: formatBearer({ id, secret }) },
  };
  return (operation: string, fields: object) =>
    new Promise((resolve, reject) => {
      request({ path: operationPath(operation), ...options }, (response) => resolve(json(response)))
        .on("error", reject)
        .end(JSON.stringify(fields));
    });
}

/** The same read and the same write through each way in. */
export const interfaces: Scenario = async (bench, scope) => {
  const { requests: count, latencySamples, fleets } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const { hosts, connect } = newFleet(muster, bench.sizes, fleets[0]);
  await connect();
  const controller = await openController(muster);
  const ways = {
    MQTT: (operation, fields) => controller.request(operation, fields),
    "the library": (operation, fields) => muster.admin.request(operation, fields),
    HTTP: overHttp(muster, scope),
  };
  const submitted = new Set<string>();
  for (const [way, ask] of Object.entries(ways)) {
    const requests = {
      "hosts/get": async (index: number) => {
        const { id } = hosts[index % hosts.length];
        assert.equal((await ask("hosts/get", { host_id: id })).host_id, id);
      },
      "tasks/submit": async (index: number) => {
        submitted.add((await ask("tasks/submit", { action: ACTION, selector: "board", params: { index } })).task_id);
      },
    };
    for (const [operation, send] of Object.entries(requests)) {
      await times(count / 5, AT_ONCE, send);
      const phase = `${operation}-${way}`.replace(/\W/g, "-");
      const rate = await muster.measure(phase, { count }, () => times(count, AT_ONCE, send));
      bench.report(`\`${operation}\` by ${way}, ${AT_ONCE} at a time`, rate);
      bench.report("One alone, median", await warmMedianOf(latencySamples, () => timed(() => send(0))));
    }
  }
  const stored = await muster.db.collection("tasks").countDocuments({ _id: { $in: [...submitted] } });
  assert.equal(stored, Object.keys(ways).length * (count + count / 5 + 2 * latencySamples));
};
