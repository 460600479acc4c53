import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { WebSocket } from "ws";
import { connect } from "../../../client/index.ts";
import { newAuthorityPem } from "../../../control-plane/access/certificate-authority.ts";
import { limits } from "../../../schemas/limits.ts";
import { authorityOf } from "../../../schemas/protocol/http.ts";
import { formatJoinString, parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { newMachine } from "../../support/agent.ts";
import { overWebSocket } from "../../support/callers.ts";
import { runMuster, tempDir } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { startTunnel } from "../../support/tunnel.ts";

// The address that it advertises leads nowhere, so that a client finds no way around a tunnel.
const server = await startServer({ args: ["--advertise", "127.0.0.2"] });
test.after.always(() => server.dispose());
const plainUrl = `ws://127.0.0.1:${server.httpPort}/mqtt`;

test("an agent and a controller that reach one HTTPS port alone join, work, move files and come back", async (t) => {
  const tunnel = await startTunnel(t, server.httpPort);
  const through = ["--websocket", `127.0.0.1:${tunnel.port}`];
  const joinString = /--join (\S+)/.exec((await server.cli("token", "create", ...through)).stdout)[1];
  t.regex(joinString, new RegExp(`^muster\\+wss://127.0.0.1:${tunnel.port}/`));
  const env = { MUSTER_PROFILE: (await server.cli("keys", "create", "ci", "--role", "runner", ...through)).stdout };
  const folder = tempDir();
  const [config, image] = [join(folder, "agent.yaml"), join(folder, "image")];
  const actions = [{ name: "exec", builtin: "exec" }];
  writeFileSync(config, JSON.stringify({ devices: [{ name: "board", driver: "simulated" }], actions }));
  writeFileSync(image, randomBytes(3 << 20));
  const agent = newMachine(t).start("--join", joinString, "--config", config);
  await agent.online();
  tunnel.shut();
  await agent.waitFor("keeps trying");
  tunnel.reopen();
  await agent.waitFor(`Connected to wss://127.0.0.1:${tunnel.port}/mqtt`);

  const files = ["--file", `image=${image}`, "--out", folder];
  const run = await runMuster(["run", "exec", "--device", "board", ...files, "--", "cp", "in/image", "out/copy"], {
    env,
  });
  t.is(run.code, 0, run.stderr);
  t.true(readFileSync(join(folder, "copy")).equals(readFileSync(image)));
  t.regex((await runMuster(["dashboard"], { env })).stdout, new RegExp(`^https://127.0.0.1:${tunnel.port}/#login=`));
});

test("files and links go to the address's own port, 443 included", (t) => {
  const text = `muster+wss://lab.example:443,[::1]:8443/${"a".repeat(64)}/token`;
  const details = parseJoinString(text);
  t.is(formatJoinString(details), text);
  t.deepEqual([...details.urls, "mqtts://lab.example:8883"].map(authorityOf), [
    "lab.example:443",
    "[::1]:8443",
    "lab.example:8883",
  ]);
});

test("--websocket names the HTTP port, or the address that it is given", async (t) => {
  const joinString = (...more) => server.cli("token", "join-string", "--websocket", ...more);
  const [own, port, named, bad] = await Promise.all([
    joinString("--json"),
    joinString("443"),
    joinString("lab.example:443"),
    joinString("https://x"),
  ]);
  t.true(own.stdout.includes(`muster+wss://127.0.0.2:${server.httpPort}/`));
  t.true(port.stdout.startsWith("muster+wss://127.0.0.2:443/"));
  t.true(named.stdout.startsWith("muster+wss://lab.example:443/"));
  t.is(bad.code, 2);
});

test("a WebSocket is pinned like any connection, and a wrong path is explained", async (t) => {
  const profile = { ...server.admin.profile, urls: [overWebSocket(server).url] };
  await t.throwsAsync(connect({ ...profile, ca: await newAuthorityPem() }), { name: "WrongServer" });
  await t.throwsAsync(connect({ ...profile, urls: [`${profile.urls[0]}x`] }), { code: "unavailable", message: /404/ });
  const controller = await connect(profile);
  const padding = "x".repeat(limits.packetBytes - 1000);
  t.is((await controller.request("keys/self", { padding })).role, "admin");
  await controller.close();
});

test("a page of another site cannot open the WebSocket", async (t) => {
  const own = `127.0.0.1:${server.httpPort}`;
  const opens = (origin, host = own) => {
    const socket = new WebSocket(plainUrl, "mqtt", { origin, headers: { host } });
    return once(socket, "open").then(
      () => socket.terminate() ?? true,
      () => false,
    );
  };
  t.true(await opens(`http://${own}`));
  t.true(await opens("https://lab.example", "lab.example"));
  t.false(await opens("https://other.example"));
  t.false(await opens("null"));
  t.false(await opens("http://other.example:8443", "other.example:8443"));
});

test("an unauthenticated client cannot make the server hold a large unfinished message", async (t) => {
  const socket = new WebSocket(plainUrl, "mqtt").on("error", () => {});
  await once(socket, "open");
  const closed = once(socket, "close");
  socket.send(Buffer.alloc(4 * limits.joinPacketBytes), { fin: false });
  socket.ping();
  t.is(await Promise.race([closed.then(() => "closed"), once(socket, "pong").then(() => "held")]), "closed");
});
