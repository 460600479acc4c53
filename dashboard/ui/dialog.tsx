import { signal } from "@preact/signals";
import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Problem } from "../../schemas/errors.ts";
import { refreshAll } from "../data/feed.ts";
import { notifyFailure } from "../data/toasts.ts";
import { Icon } from "./icons.tsx";
import { Failure } from "./layout.tsx";

/** The dialog that is open. The shell shows it. */
export const dialog = signal<VNode | undefined>(undefined);

export function openDialog(content: VNode): void {
  dialog.value = content;
}

export function closeDialog(): void {
  document.querySelector("dialog")?.close();
}

addEventListener("hashchange", closeDialog);

/** A mistake in the control with this name. A dialog brings that control into view. */
export class FieldProblem extends Problem {
  readonly field: string;

  constructor(field: string, message: string) {
    super(message);
    this.field = field;
  }
}

function reveal(form: HTMLFormElement, { field }: FieldProblem): void {
  const control = form.elements.namedItem(field);
  if (!(control instanceof HTMLElement)) return;
  control.closest("details")?.setAttribute("open", "");
  control.focus();
  control.scrollIntoView({ block: "center" });
}

interface Props {
  title: string;
  children: ComponentChildren;
  /**
   * The main button. If `run` rejects, the dialog stays as it was filled in, and shows why. `closed` aborts when the
   * dialog goes away, and a failure after that is shown on the page.
   */
  submit?: { text: string; danger?: boolean; run(form: FormData, closed: AbortSignal): Promise<void> };
  /** A note that stays in view above the buttons, unless there is an error to show there. */
  status?: ComponentChildren;
  footer?: ComponentChildren;
}

export function Dialog({ title, children, submit, status, footer }: Props): VNode {
  const element = useRef<HTMLDialogElement>(null);
  const form = useRef<HTMLFormElement>(null);
  const closed = useMemo(() => new AbortController(), []);
  const [{ busy, error }, setProgress] = useState<{ busy?: boolean; error?: unknown }>({});
  useLayoutEffect(() => {
    element.current?.showModal();
    element.current?.querySelector<HTMLElement>("input, footer button")?.focus();
    return () => closed.abort();
  }, []);
  useLayoutEffect(() => {
    if (error instanceof FieldProblem) reveal(form.current as HTMLFormElement, error);
  }, [error]);

  async function onSubmit(event: SubmitEvent): Promise<void> {
    event.preventDefault();
    if (busy) return;
    setProgress({ busy: true });
    try {
      await submit?.run(new FormData(event.target as HTMLFormElement), closed.signal);
      setProgress({});
    } catch (error) {
      if (!closed.signal.aborted) setProgress({ error });
      else if (error !== closed.signal.reason) notifyFailure(error);
    }
    refreshAll();
  }

  function onClose(): void {
    closed.abort();
    dialog.value = undefined;
  }

  return (
    <dialog ref={element} aria-labelledby="dialog-title" onClose={onClose}>
      <form
        ref={form}
        onSubmit={onSubmit}
        onInput={() => error instanceof FieldProblem && setProgress({})}
        autocomplete="off"
        spellcheck={false}
        noValidate
      >
        <header>
          <h2 id="dialog-title">{title}</h2>
          <button type="button" class="plain" aria-label="Close the dialog" onClick={closeDialog}>
            <Icon name="close" />
          </button>
        </header>
        <div class="dialog-body">{children}</div>
        {error ? <Failure error={error} /> : status}
        <footer>
          <button type="button" onClick={closeDialog}>
            {submit ? "Cancel" : "Close"}
          </button>
          {footer}
          {submit && (
            <button type="submit" class={submit.danger ? "primary danger" : "primary"} aria-disabled={busy}>
              {submit.text}
            </button>
          )}
        </footer>
      </form>
    </dialog>
  );
}

interface FieldProps {
  label: string;
  hint?: string | undefined;
  /** What is wrong with its value. It takes the place of the hint. */
  fault?: string | undefined;
  children: ComponentChildren;
}

export function Field({ label, hint, fault, children }: FieldProps): VNode {
  return (
    <div class="field">
      {/* biome-ignore lint/a11y/noLabelWithoutControl: the control is among the children */}
      <label>
        <span>{label}</span>
        {children}
      </label>
      {fault ? <small class="fault">{fault}</small> : hint && <small>{hint}</small>}
    </div>
  );
}
