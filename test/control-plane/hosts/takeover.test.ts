import test from "ava";
import { Connection } from "../../../client/transport/connection.ts";
import type { ConnectionIds } from "../../../schemas/protocol/topics.ts";
import { newMachine } from "../../support/agent.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

test("only a login that names the host's latest connection replaces one that still answers", async (t) => {
  const machine = newMachine(t);
  const id = await machine.visit("--join", (await server.admin.request("tokens/create", {})).join);
  const credential = { id, secret: machine.identity().secret };
  async function logIn(ids: ConnectionIds): Promise<Connection<"host">> {
    const onMessage = (): void => void connection.request("heartbeat", { devices: [] });
    const connection = await Connection.open({ ...server, scope: "host", credential, ids, onMessage });
    t.teardown(() => connection.close());
    return connection;
  }
  const [one, two, three] = ["1", "2", "3"].map((digit) => digit.repeat(16));
  const first = await logIn({ id: one });
  const second = await logIn({ id: two, replaces: one });
  await first.closed;
  for (const ids of [{ id: three }, { id: three, replaces: one }])
    t.like(await t.throwsAsync(logIn(ids)), { reason: "twin" });
  t.true(second.open);
});
