import type { Operator } from "../model/operator.ts";
import type { Handlers } from "../requests/routes.ts";
import { type InspectionServices, inspect } from "./inspection.ts";
import { removeSimulated } from "./remove-simulated.ts";
import { statecharts } from "./statecharts.ts";
import { fleetStatus, type StatusServices } from "./status.ts";

export function monitoringOperations(services: InspectionServices & StatusServices) {
  return {
    "fleet/status": (_, operator) => fleetStatus(services, operator),
    "fleet/inspect": ({ reference }, operator) => inspect(services, reference, operator),
    "fleet/machines": () => ({ items: statecharts }),
    "simulation/remove": ({ run }, operator) => removeSimulated(services, run, operator),
  } satisfies Partial<Handlers<"controller", Operator>>;
}
