import type { PowerState } from "../../schemas/entities/power.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { never, pause } from "../../system/async.ts";
import { ignoring, isAbortOf, isProblem } from "../../system/bugs.ts";
import type { Power } from "../config/power-schema.ts";
import { builtinSignatures } from "../config/signatures.ts";
import type { ActionContext, ActionHandler } from "./action-context.ts";

const OFF_MS = 2000;
const BOOT_MS = 60_000;

async function switchPower(context: ActionContext, command: string, signal: AbortSignal): Promise<PowerState> {
  const { device, workspace } = context;
  const { name, power: config } = device.resolved.spec;
  const { off_time = OFF_MS, boot_time = BOOT_MS } = config as Power;
  const power = new (await import("./power-switch.ts")).PowerSwitch(context, config as Power);
  // A switching that has begun is not cancelled, since nobody would know which way it had gone.
  async function set(state: "on" | "off"): Promise<PowerState> {
    await power.set(state, never()).catch((cause: unknown) => {
      if (!isProblem(cause)) throw cause;
      const left = device.downtime === "off" && state === "on" ? ", and is still off" : "";
      throw new Problem(`${name} was not switched ${state}${left}. ${messageOf(cause)}`, { cause });
    });
    device.expectDown(state === "off" ? "off" : "booting", boot_time);
    workspace.spool.writeNotice(`Switched ${name} ${state}.`);
    return state;
  }

  signal.throwIfAborted();
  if (command === "on" || command === "off") return set(command);
  if (command === "status") {
    const state = await power.read(signal);
    // Someone has used the switch's own button.
    if (state === "on" && device.downtime === "off") device.expectDown("booting", boot_time);
    return state;
  }
  await set("off").catch(async (error: unknown) => {
    // The switch may have acted without saying so.
    await set("on").catch(ignoring(isProblem));
    throw error;
  });
  // A cycle that is cancelled or interrupted only stays off for less time.
  await pause(off_time, signal).catch(ignoring(isAbortOf(signal)));
  await set("on");
  signal.throwIfAborted();
  return "on";
}

/** The action `power`, of a device whose config has that key. */
export const powerHandler: ActionHandler = {
  ...builtinSignatures.power,
  run: async (context, { params, signal }) => ({
    state: await switchPower(context, params.get("do") as string, signal),
  }),
};
