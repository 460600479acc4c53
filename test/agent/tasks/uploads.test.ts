import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { spawnMuster, tempDir, until } from "../../support/process.ts";
import { http } from "../../support/raw-host.ts";
import { newLab } from "../../support/real-host.ts";
import { startShapedLink } from "../../support/shaped-link.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const LARGE_OUTPUT = "head -c 8000000 /dev/urandom > out/dump.bin";

async function slowLab(t) {
  const link = await startShapedLink(t, server, { bitsPerSecond: 1e6 });
  const lab = await newLab(t, server, { link });
  const run = (flags, script) =>
    spawnMuster([
      "run",
      "exec",
      "--profile",
      server.profilePath,
      "--device",
      lab.deviceId,
      ...flags,
      "--",
      "sh",
      "-c",
      script,
    ]);
  const taskOf = async (command) => ({ task_id: (await command.waitFor(/Submitted (\w+)/))[1] });
  const reaches = (task, state) => until(() => lab.get(task).then((now) => now.state === state && now));
  return { link, lab, run, taskOf, reaches };
}

test.serial(
  "a large output on a slow link holds neither the verdict nor the board, and run waits for it",
  async (t) => {
    const { link, lab, run, taskOf, reaches } = await slowLab(t);
    const out = tempDir();
    const command = run(["--timeout", "20s", "--out", out], LARGE_OUTPUT);
    const task = await reaches(await taskOf(command), "succeeded");
    t.like(task, { holds: null, attempts: [{ exit_code: 0, uploading: { total_bytes: 8_000_000 } }] });
    const [{ sha256 }] = task.attempts[0].files;
    t.is((await http(server, "GET", `/v1/tasks/${task.task_id}/files/${sha256}`)).status, 503);
    t.is((await lab.sh("echo next")).stdout, "next\n");
    await command.waitFor(/(sending the log and files: [\d.]+ of 7.6 MiB.*){2}/s);
    const download = server.admin.download(task, tempDir());

    link.bitsPerSecond = Infinity;
    t.is(await command.exited, 0);
    t.is(statSync(join(out, "dump.bin")).size, 8_000_000);
    t.true(readFileSync((await download)[0]).equals(readFileSync(join(out, "dump.bin"))));
    t.like((await lab.get(task)).attempts[0], { uploading: undefined, upload_error: undefined });
  },
);

test.serial("a failure keeps its exit code and the end of its log, however long they take to arrive", async (t) => {
  const { link, run, taskOf, reaches } = await slowLab(t);
  const command = run(["--timeout", "20s"], "seq 1 1000000; echo it broke; exit 3");
  await reaches(await taskOf(command), "failed");
  link.bitsPerSecond = Infinity;
  t.is(await command.exited, 3);
  t.true(command.stdout() === `${Array.from({ length: 1_000_000 }, (_, index) => index + 1).join("\n")}\nit broke\n`);
});

test.serial("run does not pass while outputs are missing, and they follow when the host returns", async (t) => {
  const { link, lab, run, taskOf, reaches } = await slowLab(t);
  const command = run(["--lease", "4s", "--out", tempDir()], LARGE_OUTPUT);
  const task = await reaches(await taskOf(command), "succeeded");
  await lab.agent.stop("SIGKILL");
  t.is(await command.exited, 125);
  t.regex(command.stderr(), /host went silent/);
  await t.throwsAsync(server.admin.download(await lab.get(task), tempDir()), { message: /may be missing/ });

  link.bitsPerSecond = Infinity;
  await lab.launch().online();
  await until(async () => !(await lab.get(task)).attempts[0].upload_error);
  const [path] = await server.admin.download(await lab.get(task), tempDir());
  t.is(statSync(path).size, 8_000_000);
});

for (const [when, ending] of [
  ["while it runs", "sleep 600"],
  ["after it has ended", "true"],
]) {
  test.serial(`a task that is cancelled ${when} frees its board, and sends only the end of a backlog`, async (t) => {
    const { lab, reaches } = await slowLab(t);
    const task = await lab.start(
      `head -c 3000000 /dev/urandom | base64; yes | head -c 67000000; echo last words; touch ~/printed; echo > ~/printed; ${ending}`,
    );
    await until(() => lab.read("printed"));
    if (ending === "true") await reaches(task, "succeeded");
    await lab.cancel(task);
    t.is((await lab.sh("echo next")).stdout, "next\n");
    const { stdout, remarks } = await lab.ended(task);
    t.true(/^[\w+/]{76}\n/.test(stdout) && stdout.endsWith("y\nlast words\n"));
    t.regex(remarks, /\d+ bytes of the log are left out here, since the task was cancelled/);
  });
}

test.serial("outputs are not given up when their link fails after the time limit", async (t) => {
  const { link, lab, run, taskOf, reaches } = await slowLab(t);
  const out = tempDir();
  link.refuses = () => true;
  const command = run(["--timeout", "10s", "--out", out], "echo 1 > out/a");
  const task = await reaches(await taskOf(command), "succeeded");
  await command.waitFor(/the host keeps trying/);
  await until(() => Date.now() > Date.parse(task.attempts[0].started_at) + task.timeout_ms);
  const refused = link.refused;
  await until(() => link.refused > refused);
  link.refuses = () => false;
  t.is(await command.exited, 0);
  t.is(readFileSync(join(out, "a"), "utf8"), "1\n");
  t.is((await lab.get(task)).attempts[0].upload_error, undefined);
});
