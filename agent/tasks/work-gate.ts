import { unlessAborted } from "../../system/async.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";

/** While this is closed, no device takes a new task or reservation. Those that have begun go on. */
export class WorkGate {
  #closed: { opened: Promise<void>; open(): void } | undefined;

  get isOpen(): boolean {
    return !this.#closed;
  }

  close(): void {
    if (this.#closed) return;
    let open = (): void => {};
    const opened = new Promise<void>((resolve) => {
      open = resolve;
    });
    this.#closed = { opened, open };
  }

  open(): void {
    this.#closed?.open();
    this.#closed = undefined;
  }

  /** Also resolves when the signal aborts. */
  async untilOpen(signal: AbortSignal): Promise<void> {
    if (this.#closed) await unlessAborted(this.#closed.opened, signal).catch(ignoring(isAbortOf(signal)));
  }
}
