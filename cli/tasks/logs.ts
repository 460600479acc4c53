import type { Controller, Output } from "../../client/index.ts";
import { DEFAULT_CONSOLE, MOST_CONSOLES } from "../../schemas/entities/stored-console.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { type OutputPrinter, outputPrinter } from "../run/output.ts";
import { transferReporter } from "../run/progress.ts";
import { print, printToStderr, roomToPrint } from "../terminal.ts";

const WAIT_MS = 20_000;

type LogFlags = RemoteFlags & { follow?: boolean };

/** Each line of a role, or of a console other than the default one, begins with its name. */
async function printLog(
  controller: Controller,
  taskId: string,
  { follow, json }: LogFlags,
  role?: string,
): Promise<void> {
  const printers = new Map<string, OutputPrinter>();
  const { onRetry, onUploading } = transferReporter();
  /** Output with no name is printed as it comes, so a prompt's line may be open when another port speaks. */
  let unfinished: Output | undefined;
  async function finishLine(): Promise<void> {
    if (unfinished) await printers.get("")?.write({ ...unfinished, data: Buffer.from("\n") });
    unfinished = undefined;
  }
  for await (const output of controller.logs(taskId, { follow, onRetry, onUploading })) {
    const { stream, console, data } = output;
    const name = [role, console !== DEFAULT_CONSOLE && console].filter(Boolean).join("/");
    if (!printers.has(name) && printers.size <= MOST_CONSOLES)
      printers.set(name, outputPrinter({ prefix: name && `${name}: ` }));
    if (json) print(JSON.stringify({ role, stream, console, data: data.toString("base64") }));
    else {
      if (unfinished?.console !== console) await finishLine();
      await printers.get(name)?.write(output);
      if (!name) unfinished = data.at(-1) === 0x0a ? undefined : output;
    }
    await roomToPrint();
    if (process.stdout.errored) break;
  }
  if (printers.size > 1) await finishLine();
  for (const printer of printers.values()) printer.end();
}

/** With `--json`: a line for each piece of output, its bytes in base64. */
export function logs(reference: string, flags: LogFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const { task_id, state, roles } = await controller.request("tasks/resolve", { reference });
    if (flags.follow && (state === "queued" || state === "offered"))
      printToStderr(`muster: Waiting for ${task_id} to start.`);
    if (!roles) return printLog(controller, task_id, flags);
    // A group has no log of its own, and its members are not settled until it is held.
    const asked = { task_id, while_state: "waiting", wait_ms: flags.follow ? WAIT_MS : 0 } as const;
    let group = await controller.request("reservations/get", asked);
    while (flags.follow && group.state === "waiting")
      group = await controller.request("reservations/get", asked, { retryMs: Infinity });
    const members = (group.members ?? []).flatMap(({ role, task_id, device_id }) =>
      task_id && device_id ? { role, task_id } : [],
    );
    if (flags.follow) await Promise.all(members.map(({ role, task_id }) => printLog(controller, task_id, flags, role)));
    else for (const { role, task_id } of members) await printLog(controller, task_id, flags, role);
  });
}
