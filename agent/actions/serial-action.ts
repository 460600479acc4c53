import { linePattern } from "../../client/console/pattern.ts";
import { Problem } from "../../schemas/errors.ts";
import { asText } from "../../schemas/inputs.ts";
import { unlessAborted, withTimeLimit } from "../../system/async.ts";
import { NEWLINES } from "../config/signatures.ts";
import type { SharedPorts } from "../devices/device-lock.ts";
import type { ActionArgs, ActionContext } from "./action-context.ts";
import { PortClosed, SerialExpect } from "./serial-expect.ts";
import { Failure } from "./verdict.ts";

/** With these bounds, the `output` is well within its limit even if every character needs an escape. */
const REPORTED = { characters: 512, groups: 16 };

/** A board that has just been reset gets this long to come back, however short the task's timeout. */
const LEAST_PORT_WAIT_MS = 3000;

export interface SerialUse {
  ports: SharedPorts;
  /** The action's name. */
  name: string;
  /** Whether a missing port is the lab's fault even for a run that only listens. A holder may have cut the power. */
  needsPort: boolean;
  /** Gets the output that is searched. */
  onOutput(data: Buffer): void;
}

/** A wrong name is the task's mistake, and must not count towards a quarantine. */
export function checkPortName({ device }: ActionContext, name: string | undefined): void {
  const { parts, spec } = device.resolved;
  if (spec.driver === "none") throw new Failure("rejected", `${spec.name} has no serial port.`);
  // A part that is switched off may yet bring a port of that name.
  if (parts.some(({ present }) => !present)) return;
  const names = parts
    .flatMap((part) => (part.ports.length > 1 ? part.ports : [part, ...part.ports]))
    .map((each) => each.name);
  const ports = parts.flatMap((part) => part.ports.map((port) => port.name));
  if (name === undefined ? ports.length <= 1 || names.includes("console") : names.includes(name)) return;
  throw new Failure("rejected", `The parameter port must be one of ${ports.join(", ")}.`);
}

/** Sends text, waits for a pattern, or both. Resolves with the task's `output`. */
export async function runSerial({ params, signal: stop }: ActionArgs, use: SerialUse): Promise<unknown> {
  const { ports, needsPort, onOutput } = use;
  const [send, expect, port, newline] = ["send", "expect", "port", "newline"].map((name) => asText(params.get(name)));
  const timeoutMs = params.get("timeout_ms") as number;
  const portWaitMs = Math.max(timeoutMs, LEAST_PORT_WAIT_MS);
  const noPort = (): Error =>
    new Problem(`The serial port did not open within ${portWaitMs} ms. ${ports.faultOf(port)}`);
  if (needsPort || send !== undefined) {
    await withTimeLimit(portWaitMs, noPort, stop, (signal) => unlessAborted(ports.opened(port, signal), signal));
  }
  if (send !== undefined) await unlessAborted(ports.settled(port), stop);

  let recording = ports.openRecording(port, send === undefined ? undefined : use.name);
  let serial = new SerialExpect(recording, onOutput);
  function tooLong(): Error {
    const goal = expect === undefined ? "The port did not take the text" : "The expected pattern did not appear";
    const [summary, fault] = [`${goal} within ${timeoutMs} ms.`, needsPort && ports.faultOf(port)];
    return fault ? new Problem(`${summary} ${fault}`) : new Failure("action", summary, 1);
  }
  async function sendAndExpect(signal: AbortSignal): Promise<unknown> {
    if (send !== undefined) await serial.send(send + NEWLINES[newline as string], signal);
    while (expect !== undefined) {
      try {
        const found = await serial.expect(linePattern(expect), signal);
        recording.matched(serial.matchedBytes);
        const [match, ...groups] = [...found].map((text) => text?.slice(0, REPORTED.characters) ?? null);
        return { match, groups: groups.slice(0, REPORTED.groups) };
      } catch (error) {
        if (!(error instanceof PortClosed)) throw error;
        // The search has fallen so far behind that output was lost.
        await serial.close();
        recording = ports.openRecording(port);
        serial = new SerialExpect(recording, onOutput);
      }
    }
    return undefined;
  }
  return withTimeLimit(timeoutMs, tooLong, stop, sendAndExpect).finally(() => serial.close());
}
