import { writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Device } from "../../../schemas/entities/fleet.ts";
import { formatJoinString, parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { MAIN, tempDir, until } from "../../support/process.ts";
import { fakeMachine } from "../../support/sysfs.ts";
import type { Muster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import type { Scope } from "../harness/scope.ts";
import { ACTION } from "./host.ts";

const ACTIONS = [
  { name: ACTION, run: ["true"] },
  { name: "print", run: ["head", "-c", "{params.bytes}", "/dev/urandom"], params: { bytes: { type: "integer" } } },
  { name: "copy", run: ["cp", "{files.image}", "{out}/image"], files: { image: {} } },
  { name: "take", run: ["test", "-s", "{files.image}"], files: { image: {} } },
  {
    name: "text",
    run: ["sh", "-c", 'base64 /dev/urandom | head -c "$0"', "{params.bytes}"],
    params: { bytes: { type: "integer" } },
  },
  {
    name: "scatter",
    run: ["sh", "-c", 'for n in $(seq "$0"); do echo $n > out/$n; done', "{params.count}"],
    params: { count: { type: "integer" } },
  },
];

/** Joins the real agent with simulated boards, and waits until they are online. */
export async function startAgent(
  scope: Scope,
  muster: Muster,
  boards: number,
  url = `mqtts://127.0.0.1:${muster.port}`,
) {
  const { admin } = muster;
  const config = join(tempDir(), "agent.yaml");
  const listed = Array.from({ length: boards }, (_, slot) => ({ name: `b${slot}`, driver: "simulated" }));
  writeFileSync(config, JSON.stringify({ devices: listed, actions: ACTIONS }));
  const details = parseJoinString((await admin.request("tokens/create", {})).join);
  const flags = [
    `--state-dir=${tempDir()}`,
    `--config=${config}`,
    `--join=${formatJoinString({ ...details, urls: [url] })}`,
  ];
  const program = startProgram(scope, process.execPath, [MAIN, "agent", ...flags], { env: fakeMachine().env });
  const [, hostId] = await program.waitFor(/Host (\w+) is online/);
  const devices: Device[] = await until(async () => {
    const { items } = await admin.request("devices/list", { host_id: hostId, online: true });
    return items.length === boards && items;
  });
  return { program, devices };
}
