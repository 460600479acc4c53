import type { FleetEvent } from "../../client/index.ts";
import type { FleetKind } from "../../schemas/protocol/topics.ts";
import { parseSelector, selectorMatches } from "../../schemas/selector.ts";
import { unlessAborted } from "../../system/async.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { stopSignal } from "../stop-signal.ts";
import { escapeControls, print, printToStderr, roomToPrint } from "../terminal.ts";

interface WatchFlags extends RemoteFlags {
  selector?: string;
  existing?: boolean;
}

type Change = Exclude<FleetEvent, { kind: "synced" }>;

function summarise({ kind, entity }: Change): { id: string; name: string; state: string } {
  if (kind === "tasks") return { id: entity.task_id, name: entity.action, state: entity.state };
  const state = `${entity.state}, ${entity.online ? "online" : "offline"}`;
  if (kind === "hosts") return { id: entity.host_id, name: entity.name, state };
  return { id: entity.device_id, name: entity.name, state: entity.fault ? `${state}, fault` : state };
}

/** Formats changes, and drops repeats: after a reconnect, or for a change that no line shows, such as a renewal. */
class ChangeLines {
  readonly #last = new Map<string, string>();

  lineIfNew(change: Change): string | undefined {
    const { id, name, state } = summarise(change);
    const step = change.entity.history.at(-1);
    const line = `${step?.at}  ${id}  ${name}  ${state}  (${step?.event}: ${step?.cause})`;
    if (this.#last.get(id) === line) return undefined;
    if (change.kind === "tasks" && change.entity.ended_at) this.#last.delete(id);
    else this.#last.set(id, line);
    return line;
  }

  /** Whether any line had shown it. */
  forget(id: string): boolean {
    return this.#last.delete(id);
  }
}

export function watch(kinds: FleetKind[], flags: WatchFlags): Promise<void> {
  const selector = parseSelector(flags.selector ?? "");
  const stdoutClosed = new AbortController();
  process.stdout.once("error", () => stdoutClosed.abort());
  const signal = AbortSignal.any([stopSignal(), stdoutClosed.signal]);
  const onRetry = (error: Error): void => printToStderr(`muster: ${error.message} Trying again.`);
  return withController(flags, async (controller) => {
    const lines = new ChangeLines();
    const onGone = (id: string): void => {
      if (!lines.forget(id)) return;
      const line = `${new Date().toISOString()}  ${id}  gone  (deleted, or moved out of this key's pools)`;
      print(flags.json ? JSON.stringify({ kind: "gone", id }) : line);
    };
    let synced = false;
    const slow = setTimeout(() => synced || printToStderr("muster: Waiting for the fleet's present state."), SLOW_MS);
    slow.unref();
    for await (const event of controller.watch(kinds.length > 0 ? kinds : ["hosts", "devices", "tasks"], {
      signal,
      onRetry,
      onGone,
    })) {
      if (event.kind === "synced") {
        printToStderr(synced ? "muster: Up to date again." : "muster: Watching. Press Ctrl-C to stop.");
        synced = true;
      } else if (selectorMatches(selector, event.entity.labels)) {
        const line = lines.lineIfNew(event);
        if (!line || !(synced || flags.existing)) continue;
        print(escapeControls(flags.json ? JSON.stringify(event) : line));
        await unlessAborted(roomToPrint(), signal).catch(ignoring(isAbortOf(signal)));
      }
    }
  });
}
