import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect } from "node:net";
import test from "ava";
import { limits } from "../../../schemas/limits.ts";
import { bearer, post } from "../../support/callers.ts";
import { finished, MAIN, spawnProgram } from "../../support/process.ts";
import { times } from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const { profile } = server.admin;

test.serial("the example in docs/http.md runs as it is given", async (t) => {
  const example = /```sh\n(.*?)```/s.exec(readFileSync(new URL("../../../docs/http.md", import.meta.url), "utf8"))[1];
  const env = { MUSTER_DATA_DIR: server.dataDir, MUSTER_HTTP_PORT: `${server.httpPort}`, NODE: process.execPath, MAIN };
  const shell = spawnProgram("bash", ["-c", `muster() { "$NODE" "$MAIN" "$@"; }\n${example}`], { env });
  t.deepEqual(JSON.parse((await finished(shell)).stdout), { items: [], cursor: null });
});

test.serial(
  "a body that is no JSON object or is too large, and an unknown path, are refused in one form",
  async (t) => {
    for (const body of [[], "text", { padding: "x".repeat(limits.packetBytes) }, { limit: 0 }]) {
      t.like(await post(server, profile, "hosts/list", body), { status: 400, error: { code: "invalid_request" } });
    }
    t.like(await post(server, profile, "hosts/explode"), { status: 404, error: { code: "not_found" } });
  },
);

test.serial("when too many connections have shown no key, the oldest of them goes and a key's stays", async (t) => {
  async function ask(socket, line, header = "accept: */*") {
    socket.write(`${line} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n${header}\r\n\r\n`);
    return String(await once(socket, "data"));
  }
  const sockets = [];
  t.teardown(() => sockets.map((socket) => socket.destroy()));
  const open = () => sockets[sockets.push(connect(server.httpPort, "127.0.0.1").on("error", () => {})) - 1];
  const asKey = (socket) => ask(socket, "POST /v1/keys/self", `authorization: ${bearer(profile).authorization}`);
  const [known, oldest] = [open(), open()];
  await Promise.all([asKey(known), ask(oldest, "GET /healthz")]);
  const closed = once(oldest, "close");
  for (let count = 0; count < limits.anonymousConnections; count += 256) {
    await times(256, () => ask(open(), "GET /healthz"));
  }
  await closed;
  t.regex(await asKey(known), /^HTTP\/1.1 200/);
});
