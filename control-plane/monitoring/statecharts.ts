import type { AnyStateMachine, AnyStateNode } from "xstate";
import type { MachineKind, Statechart } from "../../schemas/entities/monitoring.ts";
import { deviceMachine } from "../model/device-machine.ts";
import { groupMachine } from "../model/group-machine.ts";
import { hostMachine } from "../model/host-machine.ts";
import { reservationMachine } from "../model/reservation-machine.ts";
import { taskMachine } from "../model/task-machine.ts";

function regionOf(node: AnyStateNode): Statechart["regions"][number] {
  const states: AnyStateNode[] = Object.values(node.states);
  return {
    name: node.key,
    initial: node.initial.target[0]?.key as string,
    states: states.map(({ key, type }) => ({ name: key, final: type === "final" })),
    transitions: states.flatMap((state) =>
      [...state.transitions.values()].flat().map(({ target, eventType, guard }) => ({
        from: state.key,
        to: target?.[0]?.key ?? state.key,
        event: eventType,
        guard: typeof guard === "string" ? guard : null,
      })),
    ),
  };
}

function chartOf(kind: MachineKind, { root, config }: AnyStateMachine): Statechart {
  const regions: AnyStateNode[] = root.type === "parallel" ? Object.values(root.states) : [root];
  return { kind, regions: regions.map(regionOf), definition: JSON.parse(JSON.stringify(config)) };
}

/** Read from the machines that the server runs, so a drawing cannot differ from the behaviour. */
export const statecharts: Statechart[] = [
  chartOf("host", hostMachine),
  chartOf("device", deviceMachine),
  chartOf("task", taskMachine),
  chartOf("reservation", reservationMachine),
  chartOf("group", groupMachine),
];
