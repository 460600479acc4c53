import { type AnyStateMachine, type EventFromLogic, initialTransition, type StateValue, transition } from "xstate";
import type { HistoryEntry } from "../../schemas/entities/fleet.ts";

/** Who or what set a change off, for the entity's history. */
export interface Cause {
  cause: string;
  by: string;
}

export interface Step<State> {
  state: State;
  history: HistoryEntry[];
}

interface Outcome<State> {
  state: State;
  moves: { from: string; to: string }[];
}

function leaves(state: StateValue): string[] {
  return typeof state === "string" ? [state] : Object.values(state).flatMap((region) => leaves(region ?? {}));
}

export function askedBy({ keyId }: { keyId: string }, cause = "an operator asked"): Cause {
  return { cause, by: keyId };
}

/** A history entry for an event that does not change the state. */
export function historyNote(state: string, event: string, { cause, by }: Cause): HistoryEntry {
  return { at: new Date().toISOString(), event, from: state, to: state, cause, by };
}

/**
 * Steps stored state values through an XState machine. The machine has no context, so an outcome depends on the state
 * and the event alone, and each is worked out once.
 */
export class Lifecycle<Machine extends AnyStateMachine, State extends StateValue> {
  readonly #machine: Machine;
  readonly #initial: State;
  readonly #outcomes = new Map<string, Outcome<State> | undefined>();

  constructor(machine: Machine) {
    this.#machine = machine;
    this.#initial = initialTransition(machine as AnyStateMachine)[0].value as State;
  }

  /** The state of a new entity, after the event that comes with its creation, if any. */
  begin(name: string, { cause, by }: Cause, event?: EventFromLogic<Machine>): Step<State> {
    const state = (event && this.#outcome(this.#initial, event)?.state) ?? this.#initial;
    const to = leaves(state)[0] as string;
    return { state, history: [{ at: new Date().toISOString(), event: name, from: null, to, cause, by }] };
  }

  /** The next state, with a history entry for each region that moves. Undefined if the event moves nothing. */
  step(state: State, event: EventFromLogic<Machine>, { cause, by }: Cause): Step<State> | undefined {
    const outcome = this.#outcome(state, event);
    if (!outcome) return undefined;
    const at = new Date().toISOString();
    const history = outcome.moves.map(({ from, to }) => ({ at, event: event.type, from, to, cause, by }));
    return { state: outcome.state, history };
  }

  /** The current state of each region, and the events that would move one. */
  describe(state: State): { states: string[]; accepts: string[] } {
    const accepts = this.#machine.events.filter((type) => this.#outcome(state, { type } as EventFromLogic<Machine>));
    return { states: leaves(state), accepts };
  }

  #outcome(state: State, event: EventFromLogic<Machine>): Outcome<State> | undefined {
    const key = JSON.stringify([state, event]);
    if (!this.#outcomes.has(key)) this.#outcomes.set(key, this.#compute(state, event));
    return this.#outcomes.get(key);
  }

  #compute(state: State, event: EventFromLogic<Machine>): Outcome<State> | undefined {
    const machine: AnyStateMachine = this.#machine;
    const before = machine.resolveState({ value: state, context: undefined });
    if (before.status === "done") return undefined;
    const [after] = transition(machine, before, event);
    const origins = leaves(before.value);
    const moves = leaves(after.value)
      .map((to, region) => ({ from: origins[region] as string, to }))
      .filter(({ from, to }) => from !== to);
    return moves.length > 0 ? { state: after.value as State, moves } : undefined;
  }
}
