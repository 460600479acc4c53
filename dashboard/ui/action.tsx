import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import { refreshAll } from "../data/feed.ts";
import { notify, notifyFailure } from "../data/toasts.ts";
import { closeDialog, Dialog, openDialog } from "./dialog.tsx";

interface Props {
  children: ComponentChildren;
  run(): Promise<unknown>;
  /** What to say once it has worked. */
  done?: string;
  class?: string;
  label?: string;
}

/** A button that does its work at once, and says how that went. */
export function Action({ children, run, done, label, class: look }: Props): VNode {
  const [busy, setBusy] = useState(false);
  async function onClick(): Promise<void> {
    if (busy) return;
    setBusy(true);
    await run().then(() => done && notify(done), notifyFailure);
    setBusy(false);
    refreshAll();
  }
  return (
    <button type="button" class={look} aria-label={label} aria-disabled={busy} onClick={onClick}>
      {children}
    </button>
  );
}

interface ConfirmedProps {
  verb: string;
  /** What the verb is done to. */
  name: string;
  /** What will happen, and any fields. */
  children: ComponentChildren;
  run(form: FormData): Promise<unknown>;
  done: string;
  look?: "primary" | "danger";
}

/** A button that asks first. */
export function ConfirmedAction({ verb, name, children, run, done, look }: ConfirmedProps): VNode {
  async function confirmed(form: FormData, closed: AbortSignal): Promise<void> {
    await run(form);
    if (!closed.aborted) closeDialog();
    notify(done);
  }
  const question = (
    <Dialog title={`${verb} ${name}?`} submit={{ text: verb, danger: look === "danger", run: confirmed }}>
      {children}
    </Dialog>
  );
  return (
    <button type="button" class={look} onClick={() => openDialog(question)}>
      {verb}
    </button>
  );
}
