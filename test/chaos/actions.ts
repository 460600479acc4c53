// The agents' config, and the action logs in which its actions and hooks write down what they really did.
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { now } from "./recorder.js";

/** The only place outside its own folder that a program reads or writes. */
export const actionLogFolder = (folder: string) => join(folder, "action-logs");

/** While it exists, `broken` fails a device's `before` hook, and `stop` ends its endless action. */
export const switchFile = (folder: string, deviceId: string, name: "broken" | "stop") =>
  join(actionLogFolder(folder), `${deviceId}.${name}`);

/** `drive N` stands for a tool that talks to the board, four times a second. */
const PRELUDE = `
export BOARD=$ACTION_LOGS/$MUSTER_DEVICE_ID
note() { echo "$1 $MUSTER_TASK_ID $MUSTER_ATTEMPT \${EPOCHREALTIME//[.,]/} $2" >> "$BOARD"; }
drive() { for ((i = 0; i < $1; i++)); do note drive; sleep 0.25; done; }
finish() { note exit "$1"; exit "$1"; }
export -f note drive
seconds=$MUSTER_PARAM_SECONDS code=$MUSTER_PARAM_CODE
`;

export const OUTPUT_BYTES = 2_500_000;

/** Each runs for `seconds` and exits with `code`. What one leaves behind gives up by itself after 10 s. */
const SCRIPTS = {
  plain: `[ $seconds = 0 ] || sleep $seconds`,
  pipeline: `set -o pipefail; (sleep $seconds; echo PASS; exit $code) | tee out/test.log | grep PASS; code=$?`,
  // `timeout` moves to a process group of its own.
  "under-timeout": `timeout $seconds.5 bash -c 'drive 40 | cat'; echo done`,
  background: `drive 40 & sleep $seconds`,
  "job-control": `set -m; drive 40 & sleep $seconds`,
  detached: `setsid nohup bash -c 'drive 40' > /dev/null 2>&1 & sleep $seconds`,
  "large-output": `head -c ${OUTPUT_BYTES} /dev/urandom > out/dump.bin; note output $(sha256sum < out/dump.bin)`,
  endless: `until [ -e "$BOARD.stop" ] || [ ! -d "$ACTION_LOGS" ]; do drive 1; done`,
};

/** The scripts that start a process which can outlive them. */
export const LINGERING = ["under-timeout", "background", "job-control", "detached"];

/** It takes a while to fail, and to pass for a reservation, as powering a board on does. */
const BEFORE = `
if [ -e "$BOARD.broken" ]; then sleep 1; note before 1; exit 1; fi
[ $MUSTER_ACTION != reserve ] || sleep 1
note before 0`;

/** Writes FOLDER/agent.yaml, which every agent reads. Boards with odd numbers have a `before` hook. */
export function writeAgentConfig(folder: string, devices: number) {
  const env = { ACTION_LOGS: actionLogFolder(folder) };
  const bash = (script: string) => ["bash", "-c", `${PRELUDE}${script}`];
  const params = { seconds: { type: "integer", default: 0 }, code: { type: "integer", default: 0 } };
  const config = {
    devices: Array.from({ length: devices }, (_, index) => ({
      name: `board-${index}`,
      driver: "simulated",
      labels: { kind: `k${index % 2}` },
    })),
    actions: Object.entries(SCRIPTS).map(([name, script]) => ({
      name,
      run: bash(`note start\n${script}\nfinish $code`),
      params,
      env,
    })),
    hooks: [
      { after: bash("note after"), env },
      { on: "kind=k1", before: bash(BEFORE), env },
    ],
    sandbox: { write: [actionLogFolder(folder)] },
  };
  mkdirSync(actionLogFolder(folder));
  writeFileSync(join(folder, "agent.yaml"), JSON.stringify(config));
}

/** A device's steps, in the order in which they were written. `at` is on the clock of the history. */
export function readActionLog(folder: string, deviceId: string) {
  const wallMs = Date.now() - now();
  const text = readFileSync(join(actionLogFolder(folder), deviceId), { encoding: "utf8", flag: "a+" });
  return text
    .split("\n")
    .slice(0, -1)
    .map((line) => {
      const [step, task_id, attempt, micros, value] = line.split(" ");
      return { step, task_id, attempt: Number(attempt), at: Number(micros) / 1000 - wallMs, value };
    });
}

export function readActionLogs(folder: string) {
  const ids = readdirSync(actionLogFolder(folder)).filter((name) => !name.includes("."));
  return Object.fromEntries(ids.map((id) => [id, readActionLog(folder, id)]));
}
