import test from "ava";
import { FileStore } from "../../../control-plane/storage/file-store.ts";
import { limits } from "../../../schemas/limits.ts";
import { until } from "../../support/process.ts";
import { asController, codeOf, times } from "../../support/raw-client.ts";
import { labOn, logOf, part } from "../../support/raw-host.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

async function logging(t, terms = {}) {
  const lab = labOn(t, server);
  const host = await lab.host();
  const task = await lab.submit(terms);
  const lease = await host.start();
  return { host, task, lease, send: (offset, ...parts) => host.link.call("log", { ...lease, offset, parts }) };
}

test("a gap stores nothing, and bytes that repeat are skipped", async (t) => {
  const { host, task, lease, send } = await logging(t);
  t.deepEqual(await send(3, part("def")), { offset: 0, capped: false });
  t.like(await send(0, part("abc")), { offset: 3 });
  t.like(await send(0, part("abc")), { offset: 3 });
  t.like(await send(1, part("bcd"), part("é", "stderr")), { offset: 6 });
  await host.finish(lease);
  t.is(codeOf(await host.link.ask("log", { ...lease, offset: 6, parts: [part("more")] })), "lease_lost");
  t.like(await server.admin.request("tasks/logs", { task_id: task.task_id }), {
    parts: [part("abc"), part("d"), part("é", "stderr")],
    done: true,
  });
});

test("a waiting reader gets output as it comes, and goes on from its cursor on a new connection", async (t) => {
  const { host, task, lease, send } = await logging(t);
  let cursor: string;
  let emptyPages = 0;
  async function nextAfter(step) {
    const reader = await asController(server);
    // A change of state ends a wait too, and that of the task's start can reach another server late.
    const nextPage = async () => {
      const next = await reader.call("tasks/logs", { task_id: task.task_id, cursor, wait_ms: 300_000 });
      return next.parts.length > 0 || next.done || ++emptyPages > 3 ? next : nextPage();
    };
    const [page] = await Promise.all([nextPage(), step()]);
    await reader.end();
    cursor = page.cursor;
    return [page.parts, page.done];
  }
  t.deepEqual(await nextAfter(() => send(0, part("one"))), [[part("one")], false]);
  t.deepEqual(await nextAfter(() => send(3, part("two"))), [[part("two")], false]);
  t.deepEqual(await nextAfter(() => host.finish(lease)), [[], true]);
});

test("pieces that are sent without waiting are read in order", async (t) => {
  const { host, task, lease, send } = await logging(t);
  const line = (index) => `${index}\n`.padStart(5);
  const followed = logOf(server, task, { follow: true });
  await times(300, (index) => send(index * 5, part(line(index))));
  await host.finish(lease);
  t.is(await followed, (await times(300, line)).join(""));
});

test("each attempt's log follows the last, under a heading", async (t) => {
  const { host, task, lease, send } = await logging(t, { max_attempts: 3 });
  const fault = { outcome: "failed", cause: "interrupted" };
  await send(0, part("first\n"));
  await host.finish(lease, fault);
  await host.work(fault);
  const third = await host.start();
  await host.link.call("log", { ...third, offset: 0, parts: [part("third\n")] });
  await host.finish(third);
  t.is(await logOf(server, task), `first\nAttempt 3, on ${host.ids[0]}\nthird\n`);
});

test.serial("a log stops at its limit, with a mark", async (t) => {
  const { host, task, lease, send } = await logging(t);
  const piece = part("x".repeat(700_000));
  let reply = { offset: 0, capped: false };
  while (!reply.capped) reply = await send(reply.offset, piece);
  t.true((await send(reply.offset, piece)).capped);
  await host.finish(lease);
  const log = await logOf(server, task);
  t.is(log.indexOf("\n"), limits.logBytes);
  t.is(log.slice(limits.logBytes), `\nThe log stops here, at its limit of ${limits.logBytes} bytes.\n`);
});

test.serial("a log of single bytes comes in pages that a connection can carry", async (t) => {
  const { host, task, lease, send } = await logging(t);
  const parts = await times(4000, (index) => part("x", index % 2 ? "stderr" : "stdout"));
  for (let round = 0; round < 10; round++) await send(round * 4000, ...parts);
  await host.finish(lease);
  const page = await server.admin.request("tasks/logs", { task_id: task.task_id });
  t.deepEqual([page.parts.length, page.done], [12_000, false]);
  t.is((await logOf(server, task)).length, 40_000);
});

test("one connection can ask for more logs at once than it may leave unread", async (t) => {
  const { task, send } = await logging(t);
  const piece = "x".repeat(500_000);
  await send(0, part(piece));
  await send(piece.length, part(piece));
  const reader = await asController(server);
  t.teardown(reader.end);
  const replies = await times(60, () => reader.ask("tasks/logs", { task_id: task.task_id }));
  t.deepEqual(new Set(replies.map(codeOf)), new Set(["ok"]));
});

test("a later attempt begins on a line of its own, and a page says whether more is stored", async (t) => {
  const { host, task, lease, send } = await logging(t, { max_attempts: 2 });
  await send(0, part("cut sh"));
  const read = (max_bytes) => server.admin.request("tasks/logs", { task_id: task.task_id, max_bytes });
  t.deepEqual([(await read(3)).more, (await read(100)).more], [true, undefined]);
  await host.finish(lease, { outcome: "failed", cause: "interrupted" });
  const second = await host.start();
  await host.link.call("log", { ...second, offset: 0, parts: [part("again\n")] });
  await host.finish(second);
  t.is(await logOf(server, task), `cut sh\nAttempt 2, on ${host.ids[0]}\nagain\n`);
});

test("a log counts once against its key, also after a restore, until it is removed, even after its task", async (t) => {
  const own = await ownServer(t, server);
  const lab = labOn(t, own);
  const host = await lab.host();
  await lab.submit();
  const lease = await host.start();
  for (const offset of [0, 0, 10_000])
    await host.link.call("log", { ...lease, offset, parts: [part("x".repeat(10_000))] });
  await host.finish(lease);
  const usage = () => own.db.collection("file_usage").find().toArray();
  const counted = [{ _id: own.admin.profile.key_id, bytes: 4 * 4096 }];
  t.deepEqual(await usage(), counted);
  await own.stop();
  await (await FileStore.open(own.db)).repair();
  t.deepEqual(await usage(), counted);
  await own.start(["--keep-tasks", "1s", "--keep-files", "1s"]);
  await until(async () => (await own.db.collection("logs").countDocuments()) === 0 && (await usage())[0].bytes <= 0);
  t.is((await usage())[0].bytes, 0);
});

test("a reader that asks for the task gets it with the last page, and only then", async (t) => {
  const { host, task, lease, send } = await logging(t);
  const read = (fields) => server.admin.request("tasks/logs", { task_id: task.task_id, with_task: true, ...fields });
  await send(0, part("one"));
  const { cursor, task: early } = await read({});
  t.is(early, undefined);
  const lastPage = async () => {
    const page = await read({ cursor, wait_ms: 300_000 });
    return page.done && page;
  };
  const [last] = await Promise.all([until(lastPage), host.finish(lease)]);
  t.deepEqual(last.task, await server.admin.request("tasks/get", { task_id: task.task_id }));
  t.is((await read({ with_task: false })).task, undefined);
});
