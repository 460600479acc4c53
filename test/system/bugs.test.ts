import { readdirSync, readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import test from "ava";
import * as mongodb from "mongodb";
import { ServerBug, ServerLink } from "../../agent/connection/server-link.ts";
import { Lease } from "../../agent/tasks/lease.ts";
import { sourceNamer } from "../../cli/bundle-sources.ts";
import { batched } from "../../control-plane/storage/batcher.ts";
import { isOutage } from "../../control-plane/storage/outages.ts";
import { MusterError } from "../../schemas/errors.ts";
import { ignoring, isAbort, isSystemError, logBugsWith, nameSourcesWith, reportBug } from "../../system/bugs.ts";
import { until } from "../support/process.ts";

const ROOT = new URL("../../", import.meta.url);
const SOURCE = ["agent", "broker", "cli", "client", "control-plane", "dashboard", "schemas", "system"];
const CONSTANT = String.raw`\(\) => (\{\s*\}|undefined|null|true|false|""|\[\])`;
const BLIND_HANDLER = new RegExp(
  String.raw`catch \{(?!(\s*//.*)*\s*throw )|\.catch\(\s*${CONSTANT}|"error", ${CONSTANT}`,
  "g",
);

function reports() {
  const list = [];
  logBugsWith((report) => list.push(report));
  return list;
}

function uplinkTo(request) {
  const uplink = new ServerLink();
  uplink.attach({ connection: { open: true, request }, events: { on() {} } });
  return uplink;
}

test("no handler drops an error without looking at it: use `ignoring` or `reportUnless`", (t) => {
  const blind = SOURCE.flatMap((folder) =>
    readdirSync(new URL(folder, ROOT), { recursive: true }).map((name) => `${folder}/${name}`),
  )
    .filter((path) => /\.tsx?$/.test(path))
    .flatMap((path) => {
      const text = readFileSync(new URL(path, ROOT), "utf8");
      return [...text.matchAll(BLIND_HANDLER)].map(({ index }) => `${path}:${text.slice(0, index).split("\n").length}`);
    });
  t.deepEqual(blind, []);
  for (const code of ["catch {\n}", ".catch(() => {})", ".catch(() => undefined)", '.on("error", () => {})']) {
    t.truthy(code.match(BLIND_HANDLER), code);
  }
});

test.serial("in a bundle, two callers of one line of a library are two bugs", (t) => {
  const bundle = ["//! source: node_modules/library/index.js", "throw", "//! source: cli/own.ts", "first", "second"];
  nameSourcesWith(sourceNamer(() => bundle.join("\n")));
  t.teardown(() => nameSourcesWith((frame) => frame));
  const logged = reports();
  for (const line of [4, 5, 4])
    reportBug(Object.assign(new Error(), { stack: `Error\n at f (/m/part.cjs:2:1)\n at /m/part.cjs:${line}:1` }));
  t.deepEqual(
    logged.map(({ stack }) => stack.split("\n").at(-1)),
    [" at /m/part.cjs:4:1 in cli/own.ts", " at /m/part.cjs:5:1 in cli/own.ts"],
  );
});

test.serial("a bug that repeats has its stack logged once, and hides no other", (t) => {
  const logged = reports();
  for (let id = 0; id < 500; id++) reportBug(new TypeError(`no task ${id}`));
  reportBug(new TypeError("elsewhere"));
  t.deepEqual(
    logged.map(({ count, stack }) => [count, /bugs\.test\.ts/.test(stack)]),
    [
      [1, true],
      [10, false],
      [100, false],
      [1, true],
    ],
  );
});

test.serial("only the errors that a caller expects are ignored", async (t) => {
  const logged = reports();
  const quietly = ignoring(isAbort, isSystemError);
  await sleep(1, undefined, { signal: AbortSignal.abort() }).catch(quietly);
  await readFile(new URL("no-such-file", ROOT)).catch(quietly);
  t.is(logged.length, 0);
  await readFile(undefined).catch(quietly);
  t.regex(logged[0].stack, /ERR_INVALID_ARG_TYPE/);
});

test("every kind of error that the driver has is an outage, but for its misuse", (t) => {
  const kinds = Object.entries(mongodb).filter(([, kind]) => kind?.prototype instanceof mongodb.MongoError);
  const bugs = kinds.filter(([, kind]) => !isOutage(Object.create(kind.prototype))).map(([name]) => name);
  t.true(kinds.length > 30);
  t.deepEqual(bugs.sort(), ["MongoBatchReExecutionError", "MongoCursorInUseError", "MongoInvalidArgumentError"]);
  const refusal = (code) => new mongodb.MongoServerError({ code });
  const wrapped = (code) => Object.assign(new mongodb.MongoClientBulkWriteError({}), { cause: refusal(code) });
  // Shutting down, stepping down, not primary, interrupted, out of time and out of disk.
  for (const code of [91, 189, 10107, 11600, 11602, 50, 14031]) t.true([refusal(code), wrapped(code)].every(isOutage));
  t.true(isOutage(new DOMException("", "TimeoutError")) && isOutage(AbortSignal.abort().reason));
  t.true(isOutage(Object.assign(new Error(), { syscall: "querySrv" })));
  t.false([refusal(2), wrapped(2), new TypeError(), new mongodb.BSON.BSONError(""), undefined].some(isOutage));
});

test("a bug in one batch does not fail those that wait behind it", async (t) => {
  let behind;
  const run = batched(async (inputs) => {
    if (behind) return inputs;
    behind = run("later");
    throw new TypeError("a bug");
  });
  await t.throwsAsync(run("first"), { name: "TypeError" });
  t.is(await behind, "later");
});

test.serial("a host gives up a request that always meets a bug, and does not take that for a refusal", async (t) => {
  reports();
  let tries = 0;
  const uplink = uplinkTo();
  const work = () => Promise.reject(new MusterError("internal", `Try ${++tries}.`));
  const outcome = uplink.retryUntilAnswered(work, { signal: new AbortController().signal, longestPauseMs: 1 });
  await until(() => tries === 8);
  t.false((await t.throwsAsync(outcome, { instanceOf: ServerBug })) instanceof MusterError);
});

test.serial("a listener's bug does not lose a lease, and a bug that does lose one is logged", async (t) => {
  const logged = reports();
  let reply = { lease_ms: 60 };
  const uplink = uplinkTo(async () => reply);
  const lease = new Lease(uplink, { task_id: "t", lease_id: "l", lease_ms: 60, retryable: false });
  t.teardown(() => lease.stop());
  let renewals = 0;
  lease.once("renewed", () => "".repeat(-1)).on("renewed", () => renewals++);
  lease.start();
  await until(() => renewals > 2 || lease.lost);
  t.false(lease.lost);
  reply = undefined;
  await until(() => lease.lost);
  t.deepEqual(
    logged.map(({ stack }) => stack.split(":")[0]),
    ["RangeError", "TypeError"],
  );
});
