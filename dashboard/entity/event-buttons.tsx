import type { ComponentChildren, VNode } from "preact";
import type { Inspection } from "../../schemas/entities/monitoring.ts";
import { Problem } from "../../schemas/errors.ts";
import { call } from "../data/api.ts";
import { hasRole } from "../data/session.ts";
import { Action, ConfirmedAction } from "../ui/action.tsx";
import { capitalize } from "../ui/format.ts";

/** How a person sends one event to an entity's machine. */
export interface EventButton {
  /** It gets the question's form, if there is a question. */
  run(form?: FormData): Promise<unknown>;
  done: string;
  /** What to say and ask first. Without it, the button acts at once. */
  question?: ComponentChildren;
  look?: "primary" | "danger";
  /** Whether this key may send it without being an admin. */
  allowed?: boolean;
}

interface Props {
  name: string;
  inspection: Inspection;
  /** By event, in the order of their buttons. */
  buttons: Record<string, EventButton>;
}

/** The operations are safe to repeat, so they succeed even if someone else got there first. A person must be told. */
function ifStillAccepted(id: string, event: string, run: EventButton["run"]): EventButton["run"] {
  return async (form) => {
    const { kind, states, accepts } = await call("fleet/inspect", { reference: id });
    if (accepts.includes(event)) return run(form);
    throw new Problem(`Nothing was changed: the ${kind} has meanwhile become ${states[0]}. Its timeline says by whom.`);
  };
}

/** A button for each event accepted now. Keys are indexes, so Drain keeps the focus as it becomes Resume. */
export function EventButtons({ name, inspection: { id, accepts }, buttons }: Props): VNode {
  const shown = Object.entries(buttons)
    .filter(([event, { allowed }]) => accepts.includes(event) && (allowed || hasRole("admin")))
    .map(([event, { question, run, done, look }], index) =>
      question ? (
        <ConfirmedAction
          key={index}
          verb={capitalize(event)}
          name={name}
          run={ifStillAccepted(id, event, run)}
          done={done}
          look={look}
        >
          {question}
        </ConfirmedAction>
      ) : (
        <Action key={index} run={ifStillAccepted(id, event, run)} done={done} class={look}>
          {capitalize(event)}
        </Action>
      ),
    );
  return <>{shown}</>;
}
