import type { Duplex } from "node:stream";
import { linePattern } from "../../client/console/pattern.ts";
import { withTimeLimit } from "../../system/async.ts";
import { asPattern, asText, choiceParam, integerParam, type Param } from "../config/params.ts";
import type { Recording } from "../devices/device-lock.ts";
import { type ActionContext, type ActionHandler, retryDuringReset } from "./action-context.ts";
import { PortClosed, SerialExpect } from "./serial-expect.ts";
import { Failure } from "./verdict.ts";

const NEWLINES: Record<string, string> = { crlf: "\r\n", lf: "\n", cr: "\r", none: "" };
/** With these bounds, the `output` is well within its limit even if every character needs an escape. */
const REPORTED = { characters: 512, groups: 16 };

const anyText: Param = { expected: "text", read: asText, optional: true };

function logged(context: ActionContext, port: Duplex): SerialExpect {
  return new SerialExpect(port, (data) => context.workspace.spool.write("stdout", data));
}

/** Opens a port of the locked device, and copies its output to the log. */
export async function openSerial(context: ActionContext, signal: AbortSignal, port?: string): Promise<SerialExpect> {
  return logged(context, await retryDuringReset(() => context.lock.open(port), signal));
}

/** A wrong name is the task's mistake, and must not count towards a quarantine. */
function checkPortName({ device }: ActionContext, name: string | undefined): void {
  const { parts } = device.resolved;
  const names = parts
    .flatMap((part) => (part.ports.length > 1 ? part.ports : [part, ...part.ports]))
    .map((each) => each.name);
  const ports = parts.flatMap((part) => part.ports.map((port) => port.name));
  if (name === undefined ? ports.length <= 1 || names.includes("console") : names.includes(name)) return;
  throw new Failure("rejected", `The parameter port must be one of ${ports.join(", ")}.`);
}

export const serialAction: ActionHandler = {
  params: {
    send: anyText,
    expect: { expected: "a regular expression", read: (value) => asPattern(asText(value)), optional: true },
    timeout_ms: { ...integerParam(1, 86_400_000), default: 10_000 },
    newline: { ...choiceParam(Object.keys(NEWLINES)), default: "crlf" },
    port: anyText,
  },

  async run(context, { params, signal: stop }, action) {
    const [send, expect, port, newline] = ["send", "expect", "port", "newline"].map((name) => asText(params.get(name)));
    const timeoutMs = params.get("timeout_ms") as number;
    if (send === undefined && expect === undefined) {
      throw new Failure("rejected", "Give the parameter send, the parameter expect, or both.");
    }
    checkPortName(context, port);
    const { sharedPorts } = context.lock;
    let recording: Recording | undefined;
    async function open(signal: AbortSignal, sender?: string): Promise<SerialExpect> {
      if (!sharedPorts) return openSerial(context, signal, port);
      recording = await retryDuringReset(async () => sharedPorts.openRecording(port, sender), signal);
      return logged(context, recording);
    }
    let serial = await open(stop, send === undefined ? undefined : action.name);
    const goal = expect === undefined ? "The port did not take the text" : "The expected pattern did not appear";
    const tooLong = (): Error => new Failure("action", `${goal} within ${timeoutMs} ms.`, 1);

    async function sendAndExpect(signal: AbortSignal): Promise<unknown> {
      if (send !== undefined) await serial.send(send + NEWLINES[newline as string], signal);
      while (expect !== undefined) {
        try {
          const found = await serial.expect(linePattern(expect), signal);
          recording?.matched(serial.matchedBytes);
          const [match, ...groups] = [...found].map((text) => text?.slice(0, REPORTED.characters) ?? null);
          return { match, groups: groups.slice(0, REPORTED.groups) };
        } catch (error) {
          if (!(error instanceof PortClosed)) throw error;
          // A board with native USB leaves the bus when it reboots.
          await serial.close();
          serial = await open(signal);
        }
      }
      return undefined;
    }
    return withTimeLimit(timeoutMs, tooLong, stop, sendAndExpect).finally(() => serial.close());
  },
};
