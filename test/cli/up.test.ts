import { join } from "node:path";
import test from "ava";
import { startMongo } from "../support/mongo.ts";
import { finished, freePort, spawnMuster, spawnProgram, tempDir } from "../support/process.ts";

test("muster up enrolls this machine, prints commands that run as pasted, and keeps it all across a restart", async (t) => {
  const mongo = await startMongo();
  t.teardown(mongo.stop);
  const dataDir = join(tempDir(), "it's a $folder");
  const pasted = async (line) => {
    const shell = spawnProgram("/usr/bin/env", ["-i", "/bin/sh", "-c", line], { cwd: tempDir() });
    const { code, stdout, stderr } = await finished(shell);
    t.is(code, 0, stderr);
    return stdout;
  };
  // Nothing listens there, and its own server is not sought through a proxy.
  const env = { https_proxy: `http://127.0.0.1:${await freePort()}`, no_proxy: "", NO_PROXY: "" };
  async function up() {
    const ports = ["--port", `${await freePort()}`, "--http-port", `${await freePort()}`];
    const run = spawnMuster(["up", "--simulated", "--data-dir", dataDir, "--mongodb-uri", mongo.uri, ...ports], {
      env,
    });
    t.teardown(() => run.stop("SIGKILL"));
    await run.waitFor("--listen 0.0.0.0");
    const ids = run.stdout().match(/\b[hd]_\w+/g);
    return { ...run, ids, commands: run.stdout().match(/^ {2}.*--profile.*$/gm) };
  }

  const first = await up();
  const [hosts, devices, run, token] = await Promise.all(first.commands.map(pasted));
  t.regex(hosts, new RegExp(`${first.ids[0]} .* active +online`));
  t.is(devices.match(/simulated +enrolled +online/g).length, 2);
  t.regex(run, /2 passed, 0 failed/);
  t.regex(first.stdout(), /^ {2}http:\/\/127.0.0.1:\d+\/#login=\S+$/m);
  t.regex(token, /^muster agent --join muster:\/\/\S+\n$/);
  t.is(await first.stop("SIGINT"), 0);

  const second = await up();
  t.deepEqual(second.ids, first.ids);
  const tokens = JSON.parse(await pasted(`${second.commands[3].replace("token create", "token list")} --json`));
  t.deepEqual(
    tokens.map(({ used_by }) => used_by),
    [first.ids[0], null],
  );
});
