import { appendFileSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { until } from "../../support/process.ts";
import { awaiting, isRunning, newLab, sh } from "../../support/real-host.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const HANG = `echo ran >> ~/runs; echo $$ > ~/pid; ${awaiting("go")}`;
const UNAVAILABLE = { ok: false, error: { code: "unavailable", message: "Not now." } };
const LEASE_LOST = { ok: false, error: { code: "lease_lost", message: "Gone." } };
const refusing = (name, reply) => (step) => (step.name === name ? reply : undefined);

test("a killed agent ends what was left on its return, runs `after`, and reports the attempt as interrupted", async (t) => {
  const lab = await newLab(t, server, { proxied: true, config: { hooks: [{ after: sh("echo after") }] } });
  lab.proxy.answer(refusing("log", UNAVAILABLE));
  // The group's leader is gone by the time that the agent is back, and the rest outlives its pipe's reader.
  const rest = `${awaiting("orphaned")}; echo unread; ${HANG}`;
  const task = await lab.start(`echo unsent; sh -c '${rest}' & ${awaiting("orphaned")}`);
  await until(() => lab.proxy.named("log").length > 0);
  await lab.agent.stop("SIGKILL");
  lab.touch("orphaned");
  const pid = await lab.pid();

  lab.proxy.answer(() => undefined);
  lab.launch();
  t.like(await lab.ended(task), { state: "failed", cause: "interrupted", stdout: "unsent\nafter\n" });
  t.false(isRunning(pid));
  t.is(lab.read("runs"), "ran\n");
  t.is((await lab.sh("true")).state, "succeeded");
});

test("a leftover is found though it has cleared its environment", async (t) => {
  const lab = await newLab(t, server);
  const task = await lab.start("exec env -i HOME=$HOME sh -c 'echo started; echo $$ > ~/pid; exec sleep 100'");
  const pid = await lab.pid();
  await server.admin.logs(task.task_id, { follow: true }).next();
  await lab.agent.stop("SIGKILL");
  await lab.launch().online();
  t.false(isRunning(pid));
});

test("a stopped agent ends the action, runs `after` and reports before it exits", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ after: sh("echo after") }] } });
  const task = await lab.start(HANG);
  const pid = await lab.pid();
  t.is(await lab.agent.stop(), 0);
  t.false(isRunning(pid));
  t.like(await lab.ended(task), { cause: "interrupted", message: "The agent was stopped.", stdout: "after\n" });
  t.deepEqual(lab.attemptFolders(), []);
});

test("a result outlives a kill on disk, and leaves the disk once the server has it", async (t) => {
  const lab = await newLab(t, server, { proxied: true, config: { hooks: [{ after: sh("echo after >> ~/runs") }] } });
  const held = lab.proxy.holdAt("result");
  const task = await lab.start("echo ran >> ~/runs; echo said; exit 5");
  await held;
  await lab.agent.stop("SIGKILL");
  lab.launch();
  t.like(await lab.ended(task), { cause: "action", exit_code: 5, stdout: "said\n" });
  t.is(lab.read("runs"), "ran\nafter\n");
  await until(() => lab.attemptFolders().length === 0);
});

for (const flushed of [true, false]) {
  test(`after a power cut, a success ${flushed ? "that was flushed stands" : "that was not flushed is not trusted"}`, async (t) => {
    const lab = await newLab(t, server, { proxied: true });
    lab.proxy.answer(refusing("result", UNAVAILABLE));
    const task = await lab.start("echo said");
    await until(() => lab.proxy.named("result").length > 0);
    const journal = join(lab.stateDir, "attempts", lab.attemptFolders()[0], "journal.jsonl");
    await until(() => readFileSync(journal, "utf8").includes("flushed"));
    await lab.agent.stop("SIGKILL");
    appendFileSync(journal, `\n${JSON.stringify({ boot: "an earlier one", flushed })}`);
    lab.proxy.answer(() => undefined);
    lab.launch();
    t.like(await lab.ended(task), { cause: flushed ? null : "interrupted", stdout: "said\n" });
  });
}

test("an action that cannot be retried finishes though its lease is lost, and its result is kept as late", async (t) => {
  const lab = await newLab(t, server, { proxied: true });
  const task = await lab.start(`${HANG}; echo finished; exit 4`, { lease_ms: 1000 });
  await lab.pid();
  lab.proxy.answer(refusing("renew", UNAVAILABLE));
  await until(async () => (await lab.get(task)).state === "lost");
  lab.proxy.answer(() => undefined);
  await until(() => lab.proxy.named("renew reply").some(({ body }) => body.error?.code === "lease_lost"));
  lab.touch("go");
  await until(() => lab.attemptFolders().length === 0);
  t.like(await lab.ended(task), { state: "lost", stdout: "finished\n", late: { outcome: "failed", exit_code: 4 } });
});

const silences = {
  "cut off": (lab) => lab.proxy.answer(refusing("renew", UNAVAILABLE)),
  frozen: (lab) => lab.agent.child.kill("SIGSTOP"),
  killed: (lab) => lab.agent.child.kill("SIGKILL"),
};

for (const [how, silence] of Object.entries(silences)) {
  test.serial(`an action that could be retried is dead before its lease ends, if its agent is ${how}`, async (t) => {
    const lab = await newLab(t, server, { proxied: true });
    const script = `[ $MUSTER_ATTEMPT = 2 ] && exit; trap "" TERM; echo started; ${HANG}`;
    const task = await lab.start(script, { lease_ms: 3000, max_attempts: 2 });
    const pid = await lab.pid();
    await server.admin.logs(task.task_id, { follow: true }).next();
    silence(lab);
    await until(async () => (await lab.get(task)).attempts[0].outcome);
    t.false(isRunning(pid));

    lab.proxy.answer(() => undefined);
    if (how === "killed") lab.launch();
    else lab.agent.child.kill("SIGCONT");
    t.like(await lab.ended(task), { state: "succeeded", attempt: 2 });
    t.is(lab.proxy.named("result")[0].body.cause, "interrupted");
  });
}

test.serial("renewals keep a retryable action alive for longer than one lease", async (t) => {
  const lab = await newLab(t, server, { proxied: true });
  const task = await lab.start(HANG, { lease_ms: 2000, max_attempts: 2 });
  await until(() => lab.proxy.named("renew reply").length > 4);
  lab.touch("go");
  t.like(await lab.ended(task), { state: "succeeded", attempt: 1 });
});

test("nothing starts if the first renewal is refused, and that offer is never taken again", async (t) => {
  const lab = await newLab(t, server, { proxied: true });
  lab.proxy.answer(refusing("renew", LEASE_LOST));
  const task = await lab.start("echo ran >> ~/runs");
  await until(() => lab.proxy.named("claim reply").filter(({ body }) => body.result?.assignment).length >= 2);
  t.is(lab.read("runs"), "");
  lab.proxy.answer(() => undefined);
  t.like(await lab.ended(task), { state: "succeeded", attempt: 1 });
  t.is(lab.read("runs"), "ran\n");
});

test("a second copy of an assignment does not run again", async (t) => {
  const lab = await newLab(t, server, { proxied: true });
  const task = await lab.start(HANG);
  await lab.pid();
  const { result } = lab.proxy.named("claim reply").at(-1).body;
  const claims = lab.proxy.named("claim").length;
  const replies = { claim: result, renew: { lease_ms: 60_000, cancel: false } };
  lab.proxy.answer(({ name }) => replies[name] && { ok: true, result: replies[name] });
  lab.touch("go");
  await lab.ended(task);
  await until(() => lab.proxy.named("claim").length >= claims + 3);
  t.is(lab.read("runs"), "ran\n");
});

test("a cancellation is also heard from a renewal", async (t) => {
  const lab = await newLab(t, server, { proxied: true });
  const task = await lab.start(HANG, { lease_ms: 4000 });
  await lab.pid();
  lab.proxy.answer(refusing("renew", { ok: true, result: { lease_ms: 4000, cancel: true } }));
  t.is((await lab.ended(task)).state, "cancelled");
});

test("an action finishes while the server is down, and its whole log, its files and its result follow", async (t) => {
  const own = await ownServer(t, server);
  const lab = await newLab(t, own);
  const script = `seq 1 20000; ${HANG}; seq 20001 200000; echo report > out/report`;
  const task = await lab.start(`${script}; echo $$ > ~/done`, { lease_ms: 5000 });
  await lab.pid();
  await own.stop("SIGKILL");
  lab.touch("go");
  await lab.pid("done");
  await own.start();
  const ended = await lab.ended(task);
  t.like(ended, { state: "succeeded", files: [{ path: "report", size: 7 }] });
  t.true(ended.stdout === Array.from({ length: 200_000 }, (_, index) => `${index + 1}\n`).join(""));
});

test("an attempt that cannot be journaled does not run and says why, and the next waits for the disk", async (t) => {
  const lab = await newLab(t, server);
  writeFileSync(join(lab.stateDir, "attempts"), "");
  const refused = await lab.sh("echo ran >> ~/runs");
  t.is(refused.cause, "lab");
  t.regex(refused.message, /cannot write to its state folder/);
  t.is(lab.read("runs"), "");
  const next = await lab.start("true");
  await lab.agent.waitFor("takes no work until the state folder can be written");
  t.is((await lab.get(next)).state, "queued");
  rmSync(join(lab.stateDir, "attempts"));
  t.is((await lab.ended(next)).state, "succeeded");
});

test("a torn journal is cleared away, and one from a newer Muster stops the agent", async (t) => {
  const lab = await newLab(t, server);
  async function restartWith(journal) {
    await lab.agent.stop();
    mkdirSync(join(lab.stateDir, "attempts/old"), { recursive: true });
    writeFileSync(join(lab.stateDir, "attempts/old/journal.jsonl"), journal);
    return lab.launch();
  }
  await restartWith('\n{"format":1,"ticket":{"task');
  await until(() => lab.attemptFolders().length === 0);
  const agent = await restartWith('\n{"format":2}');
  t.not(await agent.exited, 0);
  t.regex(agent.output(), /written by a newer Muster/);
});
