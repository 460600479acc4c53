import { signal } from "@preact/signals";
import { messageOf } from "../../schemas/errors.ts";

const SHOWN_MS = { good: 4000, bad: 15_000 };
const MOST_SHOWN = 3;

export interface Notice {
  text: string;
  tone: keyof typeof SHOWN_MS;
}

export const notices = signal<Notice[]>([]);

export function dismiss(notice: Notice): void {
  notices.value = notices.value.filter((other) => other !== notice);
}

export function notify(text: string, tone: Notice["tone"] = "good"): void {
  const notice = { text, tone };
  notices.value = [...notices.value, notice].slice(-MOST_SHOWN);
  setTimeout(() => dismiss(notice), SHOWN_MS[tone]);
}

export function notifyFailure(error: unknown): void {
  notify(messageOf(error), "bad");
}
