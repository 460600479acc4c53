import { signal } from "@preact/signals";
import { messageOf } from "../../schemas/errors.ts";

/** A warning is about something that the user did not do, and may not be watching for, so it stays until dismissed. */
const SHOWN_MS = { good: 4000, bad: 15_000, warn: undefined };
const MAX_SHOWN = 3;

export interface Toast {
  text: string;
  tone: keyof typeof SHOWN_MS;
  /** Of the ids in its text. */
  names: Record<string, string>;
}

export const toasts = signal<Toast[]>([]);

export function dismiss(toast: Toast): void {
  toasts.value = toasts.value.filter((other) => other !== toast);
}

export function notify(text: string, tone: Toast["tone"] = "good", names: Toast["names"] = {}): void {
  const toast = { text, tone, names };
  toasts.value = [...toasts.value, toast].slice(-MAX_SHOWN);
  if (SHOWN_MS[tone]) setTimeout(() => dismiss(toast), SHOWN_MS[tone]);
}

export function notifyFailure(error: unknown): void {
  notify(messageOf(error), "bad");
}
