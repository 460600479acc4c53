import type { ComponentChildren, VNode } from "preact";
import { hasRole } from "../data/session.ts";
import { Action, ConfirmedAction } from "../ui/action.tsx";
import { capitalize } from "../ui/format.ts";

/** How an admin sends one event to an entity's machine. */
export interface EventButton {
  /** It gets the question's form, if there is a question. */
  run(form?: FormData): Promise<unknown>;
  done: string;
  /** What to say and ask first. Without it, the button acts at once. */
  question?: ComponentChildren;
  look?: "primary" | "danger";
}

interface Props {
  name: string;
  /** The events that the machine would accept now. */
  accepts: string[];
  /** By event, in the order of their buttons. */
  buttons: Record<string, EventButton>;
}

/** A button for each event accepted now. Keys are indexes, so Drain keeps the focus as it becomes Resume. */
export function EventButtons({ name, accepts, buttons }: Props): VNode | null {
  if (!hasRole("admin")) return null;
  const shown = Object.entries(buttons)
    .filter(([event]) => accepts.includes(event))
    .map(([event, { question, run, done, look }], index) =>
      question ? (
        <ConfirmedAction key={index} verb={capitalize(event)} name={name} run={run} done={done} look={look}>
          {question}
        </ConfirmedAction>
      ) : (
        <Action key={index} run={run} done={done} class={look}>
          {capitalize(event)}
        </Action>
      ),
    );
  return <>{shown}</>;
}
