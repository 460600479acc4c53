// Servers with small heaps, and ways to fill their queues.
import { asKey } from "./callers.ts";
import { random, times } from "./raw-client.ts";

const PROBE = new URL("heap-probe.js", import.meta.url);

export const heapOf = (mebibytes) => ({
  NODE_OPTIONS: `--max-old-space-size=${mebibytes} --expose-gc --import=${PROBE}`,
});

/** The bytes of heap that a server with `heapOf` uses, after collecting garbage. */
export async function heapUsed({ process }) {
  const probe = process.output().split("heap probe").length;
  process.child.kill("SIGUSR2");
  return Number((await process.waitFor(new RegExp(`heap probe ${probe}: (\\d+);`)))[1]);
}

/** A new runner key, with a connection of its own. */
export async function newRunner(t, server, terms = {}) {
  const { key, profile } = await server.admin.request("keys/create", { name: random(6), role: "runner", ...terms });
  const link = await asKey(server, profile);
  t.teardown(link.end);
  return { ...key, profile, ask: link.ask, call: link.call };
}

/** Submits in bursts until one has a refusal. Resolves with that refusal, and with how many were accepted. */
export async function fill(runner, fieldsOf, burst = 50, operation = "tasks/submit") {
  for (let accepted = 0; ; ) {
    const replies = await times(burst, () => runner.ask(operation, { action: "fill", ...fieldsOf() }));
    accepted += replies.filter(({ ok }) => ok).length;
    const refusal = replies.find(({ ok }) => !ok)?.error;
    if (refusal) return { accepted, refusal };
  }
}

const many = (count, make) => Array.from({ length: count }, (_, index) => make(index));
/** One character beyond Latin-1 doubles the size of the whole string. */
const wide = (length) => `${random(length / 2).slice(1)}ж`;
const DAY_MS = 86_400_000;

/** The submissions that cost most memory for their size. Nothing in one is shared with the next. */
export const shapes = {
  "the smallest tasks": () => ({ selector: "" }),
  "tasks with deadlines and selectors of their own": () => ({
    selector: `a=${random(4)}`,
    action: random(32),
    idempotency_key: wide(256),
    client_lease_ms: DAY_MS,
    start_within_ms: DAY_MS,
  }),
  "64 long labels": () => ({ selector: "", labels: Object.fromEntries(many(64, () => [random(31), wide(256)])) }),
  "64 short labels": () => ({ selector: "", labels: Object.fromEntries(many(64, () => [random(4), random(2)])) }),
  "64 KB of two-byte parameters": () => ({ selector: "", params: { text: wide(65_000) } }),
  "64 KB of empty objects": () => ({ selector: "", params: { list: many(21_000, () => ({})) } }),
  "selectors with 1,300 values": () => ({ selector: `a in (${many(1300, () => `ж${random(1)[0]}`)}),b=${random(4)}` }),
  "selectors with 800 pools": () => ({ selector: `pool in (${many(800, () => random(2))})` }),
  "selectors with 32 terms": () => ({ selector: `${many(31, () => "a in (b)")},${random(4)}` }),
  "64 input files": (file) => ({
    selector: "",
    files: Object.fromEntries(many(64, () => [`f${random(31)}`, { ...file, filename: wide(250) }])),
  }),
};
