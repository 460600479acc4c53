import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

/**
 * Writes FOLDER/agent.yaml, for agents whose HOME is that folder. Its action `work` and its `after` hook note each
 * step in their device's ledger, even when a size limit stands for a full disk.
 */
export function writeLedgerConfig(folder: string, devices: number) {
  const note = (step) =>
    `ulimit -S -f unlimited; echo ${step} $MUSTER_TASK_ID $MUSTER_ATTEMPT >> ~/ledgers/$MUSTER_DEVICE_ID`;
  const script = `${note("start")}; [ $MUSTER_PARAM_SECONDS = 0 ] || sleep $MUSTER_PARAM_SECONDS; ${note("end")}; exit $MUSTER_PARAM_CODE`;
  const config = {
    devices: Array.from({ length: devices }, (_, index) => ({
      name: `board-${index}`,
      driver: "simulated",
      labels: { kind: `k${index % 2}` },
    })),
    actions: [
      { name: "work", run: ["sh", "-c", script], params: { seconds: { type: "integer" }, code: { type: "integer" } } },
    ],
    hooks: [{ after: ["sh", "-c", note("cleanup")] }],
    sandbox: { write: ["ledgers"] },
  };
  mkdirSync(join(folder, "ledgers"));
  writeFileSync(join(folder, "agent.yaml"), JSON.stringify(config));
}

/** Each device's lines, by its id. */
export function readLedgers(folder: string) {
  const linesOf = (id) =>
    readFileSync(join(folder, "ledgers", id), "utf8")
      .split("\n")
      .filter(Boolean);
  return Object.fromEntries(readdirSync(join(folder, "ledgers")).map((id) => [id, linesOf(id)]));
}
