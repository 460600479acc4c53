import type { Operator } from "../model/operator.ts";
import type { Handlers } from "../requests/routes.ts";
import { runsOf } from "./device-runs.ts";
import { type InspectionServices, inspect } from "./inspection.ts";
import { removeSimulated } from "./remove-simulated.ts";
import { statecharts } from "./statecharts.ts";
import { fleetStats } from "./stats.ts";
import { fleetStatus, type StatusServices } from "./status.ts";

export function monitoringOperations(services: InspectionServices & StatusServices) {
  return {
    "fleet/status": (_, operator) => fleetStatus(services, operator),
    "fleet/inspect": ({ reference }, operator) => inspect(services, reference, operator),
    "fleet/stats": (request, operator) => fleetStats(services, request, operator),
    "devices/runs": async ({ device_ids, limit }, operator) => ({
      items: await Promise.all(
        device_ids.map(async (device_id) => ({ device_id, runs: await runsOf(services, device_id, limit, operator) })),
      ),
    }),
    "fleet/machines": () => ({ items: statecharts }),
    "simulation/remove": ({ run }, operator) => removeSimulated(services, run, operator),
  } satisfies Partial<Handlers<"controller", Operator>>;
}
