import { signal } from "@preact/signals";
import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { refreshAll } from "../data/feed.ts";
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

interface Props {
  title: string;
  children: ComponentChildren;
  /** The main button. If `run` rejects, the dialog stays as it was filled in, and shows why. */
  submit?: { text: string; danger?: boolean; run(form: FormData): Promise<void> };
  footer?: ComponentChildren;
}

export function Dialog({ title, children, submit, footer }: Props): VNode {
  const element = useRef<HTMLDialogElement>(null);
  const [{ busy, error }, setProgress] = useState<{ busy?: boolean; error?: unknown }>({});
  useLayoutEffect(() => {
    element.current?.showModal();
    element.current?.querySelector<HTMLElement>("input, footer button")?.focus();
  }, []);

  async function onSubmit(event: SubmitEvent): Promise<void> {
    event.preventDefault();
    if (busy) return;
    setProgress({ busy: true });
    try {
      await submit?.run(new FormData(event.target as HTMLFormElement));
      setProgress({});
    } catch (error) {
      setProgress({ error });
    }
    refreshAll();
  }

  return (
    <dialog ref={element} aria-labelledby="dialog-title" onClose={() => (dialog.value = undefined)}>
      <form onSubmit={onSubmit} autocomplete="off" spellcheck={false}>
        <header>
          <h2 id="dialog-title">{title}</h2>
          <button type="button" class="plain" aria-label="Close the dialog" onClick={closeDialog}>
            <Icon name="close" />
          </button>
        </header>
        {children}
        <Failure error={error} />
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

export function Field({ label, hint, children }: { label: string; hint?: string; children: ComponentChildren }): VNode {
  return (
    <div class="field">
      {/* biome-ignore lint/a11y/noLabelWithoutControl: the control is among the children */}
      <label>
        <span>{label}</span>
        {children}
      </label>
      {hint && <small>{hint}</small>}
    </div>
  );
}
