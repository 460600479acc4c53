import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import type { ExecutionContext } from "ava";
import { RESERVE } from "./consoles.ts";
import { finished, runMuster, spawnMuster, spawnProgram, tempDir } from "./process.ts";
import { EXEC, fileWith, newLab } from "./real-host.ts";

const ECHO = 'require("net").createServer((tcp) => tcp.pipe(tcp)).listen(process.argv[1], "127.0.0.1")';
const SERVE = { name: "serve", forward: "auto", run: [process.execPath, "-e", ECHO, "{forward}"] };
/** Sends a word to the URL in its argument, and prints it once it has come back. */
const ASK = `const { port } = new URL(process.argv[1] ?? process.env.MUSTER_SERIAL_URL);
  const tcp = require("net").connect(port, "127.0.0.1");
  let heard = "";
  tcp.on("data", (data) => (heard += data).includes("marco") && process.stdout.write("polo", () => process.exit()));
  tcp.write("marco\\n");`;

interface Route {
  /** For `token create` and `keys create`. */
  flags?: string[];
  /** Where the ports are mapped to: it replaces the address in the join string and the profile. */
  address?: string;
  env?: Record<string, string>;
  fileBytes?: number;
}

/** Joins a real agent by a route, and runs real commands by it: a task with files both ways, a console and a forward. */
export async function useWholeRoute(t: ExecutionContext, server, route: Route) {
  const { flags = [], address, env: extra = {}, fileBytes = 2 << 20 } = route;
  const [token, key] = await Promise.all([
    server.cli("token", "create", "--json", ...flags),
    server.cli("keys", "create", randomBytes(6).toString("hex"), "--role", "runner", "--json", ...flags),
  ]);
  const mapped = (url: string): string => (address ? url.replace(/\/\/[^/]+/, `//${address}`) : url);
  const joinString = mapped(JSON.parse(token.stdout).join);
  const { profile } = JSON.parse(key.stdout);
  const env = { ...extra, MUSTER_PROFILE: JSON.stringify({ ...profile, urls: profile.urls.map(mapped) }) };
  const config = { actions: [EXEC, RESERVE, SERVE] };
  const lab = await newLab(t, server, { link: { join: () => joinString }, env: extra, config });
  const device = ["--device", lab.deviceId];

  const [image, folder] = [randomBytes(fileBytes), tempDir()];
  const files = ["--file", `image=${fileWith(image)}`, "--out", folder];
  const run = await runMuster(["run", "exec", ...device, ...files, "--", "cp", "in/image", "out/copy"], { env });
  t.is(run.code, 0, run.stderr);
  t.true(readFileSync(join(folder, "copy")).equals(image));

  const held = await runMuster(["reserve", lab.deviceId, "--", process.execPath, "-e", ASK], { env });
  t.regex(held.stdout, /polo/, held.stderr);

  const started = await runMuster(["run", "serve", ...device, "--detach", "--json"], { env });
  const task = JSON.parse(started.stdout);
  const forward = spawnMuster(["forward", task.task_id], { env });
  t.teardown(() => forward.stop("SIGKILL"));
  const [local] = await forward.waitFor(/127\.0\.0\.1:\d+/);
  t.is(
    (await finished(spawnProgram(process.execPath, ["-e", ASK, `tcp://${local}`]))).stdout,
    "polo",
    forward.output(),
  );
  await forward.stop();
  await lab.cancel(task);
  await lab.ended(task);
  return { lab, env, joinString };
}
