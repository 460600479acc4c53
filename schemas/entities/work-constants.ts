// Apart from the schemas, which take a command longer to build than its request takes.

/** The action of a task that is a reservation. A device has it only if its host's config says so. */
export const RESERVE = "reserve";

export const finalStates = ["succeeded", "failed", "cancelled", "lost"] as const;

export function isFinal(state: string): boolean {
  return (finalStates as readonly string[]).includes(state);
}

/** Why a task did not succeed. */
export const failureCauses = {
  action: "The action ran and failed.",
  timeout: "The action ran past its time limit.",
  rejected: "The host refused the task's parameters or files. Nothing ran.",
  lab: "The lab is at fault: a hook failed, or a device, tool or file was missing.",
  interrupted: "The agent stopped, or was cut off, while the action ran.",
  lease_lost: "The host stopped renewing its lease, so the outcome is unknown.",
  not_started: "No device took the task before its deadline.",
  device_removed: "The devices that could run it were removed from their hosts' configs, or retired, while it waited.",
  cancelled: "It was cancelled.",
  client_gone: "The client that was waiting for it went away.",
} as const;

export type FailureCause = keyof typeof failureCauses;
