import { POWER } from "../../schemas/entities/power.ts";
import type { Labels } from "../../schemas/fields.ts";
import { selectorMatches } from "../../schemas/selector.ts";
import type { DeclaredAction } from "./action-schema.ts";
import type { AgentConfig } from "./schema.ts";

const HOOK_TIMEOUT_MS = 60_000;
const HEALTH_INTERVAL_MS = 300_000;

export type Builtin =
  "serial" | "exec" | "reserve" | "power" | "simulated-flash" | "simulated-flash-and-test" | "simulated-power-cycle";
export type Action = Omit<DeclaredAction, "on" | "builtin"> & { builtin?: Builtin | undefined };

export interface Hook {
  name: "before" | "after" | "health";
  run: string[];
  env: DeclaredAction["env"];
  timeout: number;
}

/** What the config lets one device do. */
export interface DeviceActions {
  byName: Map<string, Action>;
  before: Hook | undefined;
  after: Hook | undefined;
  health: Hook | undefined;
  healthIntervalMs: number;
}

const simulatedActions: Action[] = [
  { name: "flash", builtin: "simulated-flash" },
  { name: "flash-and-test", builtin: "simulated-flash-and-test" },
  { name: "power-cycle", builtin: "simulated-power-cycle", recovery: true },
  { name: "serial", builtin: "serial" },
  { name: "reserve", builtin: "reserve" },
];

const powerAction: Action = { name: POWER, builtin: "power", recovery: true, uses_serial: false };

export function deviceActionsOf(
  config: AgentConfig,
  labels: Labels,
  { driver, power }: { driver: string; power?: object | undefined },
): DeviceActions {
  const declared = config.actions.filter(({ on }) => selectorMatches(on, labels));
  const hooks = config.hooks.filter(({ on }) => selectorMatches(on, labels));
  const actions = [...(driver === "simulated" ? simulatedActions : []), ...declared, ...(power ? [powerAction] : [])];
  function hook(name: Hook["name"]): Hook | undefined {
    const entry = hooks.findLast((each) => each[name]);
    return entry && { name, run: entry[name] as string[], env: entry.env, timeout: entry.timeout ?? HOOK_TIMEOUT_MS };
  }
  return {
    byName: new Map(actions.map((action) => [action.name, action])),
    before: hook("before"),
    after: hook("after"),
    health: hook("health"),
    healthIntervalMs: hooks.findLast(({ health }) => health)?.health_interval ?? HEALTH_INTERVAL_MS,
  };
}

/** The names of the actions, as `devices/enroll` takes them. */
export function actionNames({ byName }: DeviceActions): { actions: string[]; recovery_actions: string[] } {
  const names = [...byName.keys()];
  return { actions: names, recovery_actions: names.filter((name) => byName.get(name)?.recovery) };
}
