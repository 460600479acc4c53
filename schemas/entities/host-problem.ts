import { z } from "zod";
import { identifier, printable } from "../fields.ts";

/** Something wrong with a host itself, as its agent reports it. */
export const hostProblem = z.object({
  kind: identifier.describe("Such as `config`, `disk` or `task`. A host has at most one problem of each kind."),
  message: printable(1, 512).describe("The cause. Viewers read it, so it must quote neither the config nor a task."),
  blocks_work: z.boolean().describe("The host takes no tasks until this ends."),
});

export const hostProblems = z.array(hostProblem).max(16);

export type HostProblem = z.infer<typeof hostProblem>;

/** The problem and its effect, in the words that every view uses. */
export function describeHostProblem({ kind, message, blocks_work }: HostProblem): string {
  if (blocks_work) return `It takes no work. ${message}`;
  if (kind !== "config") return message;
  return `Its config was not reloaded, and the last good one stays in force. ${message} The agent's log says more.`;
}
