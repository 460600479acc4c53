import type { ComponentChildren, VNode } from "preact";
import { hasRole } from "../data/session.ts";
import { Action, ConfirmedAction } from "../ui/action.tsx";
import { capitalize } from "../ui/format.ts";

/** How an admin sends one event to an entity's machine. */
export interface Move {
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
  moves: Record<string, Move>;
}

/** A button for each move that can be made now. They are keyed by place, so Drain keeps the focus as it becomes Resume. */
export function Moves({ name, accepts, moves }: Props): VNode | null {
  if (!hasRole("admin")) return null;
  const buttons = Object.entries(moves)
    .filter(([event]) => accepts.includes(event))
    .map(([event, { question, run, done, look }], place) =>
      question ? (
        <ConfirmedAction key={place} verb={capitalize(event)} name={name} run={run} done={done} look={look}>
          {question}
        </ConfirmedAction>
      ) : (
        <Action key={place} run={run} done={done} class={look}>
          {capitalize(event)}
        </Action>
      ),
    );
  return <>{buttons}</>;
}
