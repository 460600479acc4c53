import ms from "ms";
import type { PowerState } from "../../schemas/entities/power.ts";
import { Problem } from "../../schemas/errors.ts";
import { pause, withTimeLimit } from "../../system/async.ts";
import { fillInVars, requireVars } from "../config/device-values.ts";
import { fillIn } from "../config/placeholders.ts";
import { commandsOf, type Power, powerTemplates } from "../config/power-schema.ts";
import type { ActionContext } from "./action-context.ts";
import { factsOf } from "./device-facts.ts";
import { askSwitch } from "./power-http.ts";
import { runCommand } from "./run-command.ts";

const TIMEOUT_MS = 30_000;
const READ_AGAIN_MS = 500;
const KEPT = { output: 64 * 1024, inError: 300 };
const UHUBCTL_PATTERNS = { on_pattern: "Port \\d+: \\w{4} power", off_pattern: "Port \\d+: \\w{4} " };

type Step = "on" | "off" | "status";

/** A device's power, as its config says to switch and read it. Every failure is a Problem. */
export class PowerSwitch {
  readonly #context: ActionContext;
  readonly #power: Power;

  constructor(context: ActionContext, power: Power) {
    requireVars(powerTemplates(power), context.device.resolved.spec);
    this.#context = context;
    this.#power = power.uhubctl ? { ...power, ...UHUBCTL_PATTERNS } : power;
  }

  read(signal: AbortSignal): Promise<PowerState> {
    return this.#limited(() => "The switch did not answer", signal, this.#read);
  }

  /** Where the state can be read, this resolves only once it is the one asked for. */
  set(wanted: "on" | "off", stop: AbortSignal): Promise<void> {
    let fault = "The switch did not answer";
    const work = async (signal: AbortSignal): Promise<void> => {
      if (wanted === "off") await this.#requireSafeSocket();
      await this.#perform(wanted, signal);
      while (![wanted, "unknown"].includes(await this.#read(signal))) {
        fault = `The switch took the command, but did not turn ${wanted}`;
        await pause(READ_AGAIN_MS, signal);
      }
    };
    return this.#limited(() => fault, stop, work);
  }

  #limited<T>(fault: () => string, stop: AbortSignal, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const { timeout = TIMEOUT_MS } = this.#power;
    return withTimeLimit(timeout, () => new Problem(`${fault()} within ${ms(timeout)}.`), stop, work);
  }

  readonly #read = async (signal: AbortSignal): Promise<PowerState> => {
    const { http, on_pattern, off_pattern = "" } = this.#power;
    if (!(http ?? commandsOf(this.#power))?.status) return "unknown";
    if (!on_pattern) return (await this.#perform("status", signal, [0, 1])).code === 0 ? "on" : "off";
    const { text } = await this.#perform("status", signal);
    if (new RegExp(on_pattern, "m").test(text)) return "on";
    if (new RegExp(off_pattern, "m").test(text)) return "off";
    throw new Problem("The switch's status says neither on nor off. Check the host's config, and its credentials.");
  };

  async #perform(step: Step, signal: AbortSignal, goodCodes = [0]): Promise<{ code: number; text: string }> {
    const { http } = this.#power;
    const request = http?.[step];
    if (request)
      return { code: 0, text: await askSwitch(http, request, this.#context.device.resolved.spec.vars, signal) };
    const commands = commandsOf(this.#power);
    let text = "";
    const onOutput = (data: Buffer): void => {
      text = (text + data).slice(-KEPT.output);
    };
    const code = await runCommand(
      this.#context,
      { run: commands?.[step], env: commands?.env },
      { signal },
      { onOutput },
    );
    if (goodCodes.includes(code)) return { code, text };
    throw new Problem(`The command for ${step} exited with ${code}. ${text.slice(-KEPT.inError)}`.trim());
  }

  /** Refuses to switch off a hub's port that could not be switched on again, or that other work depends on. */
  async #requireSafeSocket(): Promise<void> {
    const { uhubctl } = this.#power;
    if (!uhubctl) return;
    const { device, lock } = this.#context;
    const facts = factsOf(await lock.resolve());
    const [hub, port] = [uhubctl.location, uhubctl.port].map((text) =>
      fillIn(text, (name) => facts.get(name) ?? fillInVars(`{${name}}`, device.resolved.spec.vars)),
    );
    const onComputer = /^\d+$/.test(hub as string);
    // A socket of the computer itself has no {hub} while it is empty.
    if (onComputer && /^\{(\w+\.)?hub\}$/.test(uhubctl.location))
      throw new Problem(
        "It is on no hub. To switch a socket of the computer itself, give `uhubctl` a location and a port.",
      );
    const socket = `${hub}${onComputer ? "-" : "."}${port}.`;
    const other = device.neighbours.find(
      ({ inUse, resolved }) => inUse && resolved.parts.some(({ usb }) => `${usb?.busPath}.`.startsWith(socket)),
    );
    if (other)
      throw new Problem(
        `${other.resolved.spec.name} is on the same USB socket, and is in use. Wait for its work to end.`,
      );
  }
}
