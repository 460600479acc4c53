/** The action that a device has if its host's config gives it `power`. Its parameter `do` is one of `powerCommands`. */
export const POWER = "power";
export const powerCommands = ["on", "off", "cycle", "status"] as const;
/** A host gives this label to a device that it has switched off. */
export const SWITCHED_OFF = "switched_off";
/** Outside a reservation, a command that the device has not taken by then is dropped, so that it surprises nobody later. */
export const POWER_START_WITHIN_MS = 20_000;

export type PowerCommand = (typeof powerCommands)[number];
/** The `state` in the task's output. It is unknown only for `status`, if the config has no way to read it. */
export type PowerState = "on" | "off" | "unknown";
/** `power` in a device's driver metadata, while its host expects it to be down. */
export type Downtime = "off" | "booting";
