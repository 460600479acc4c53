import { resetIdentity } from "../../agent/identity/reset.ts";
import { escapeControls, print } from "../terminal.ts";
import { runAsOwnerOf } from "./as-owner.ts";

export async function reset({ stateDir }: { stateDir: string }): Promise<void> {
  process.exitCode = runAsOwnerOf(stateDir, "reset");
  if (process.exitCode !== undefined) return;
  const { hostId, backup, urls } = await resetIdentity(stateDir);
  const lines = [
    "This machine now has no identity.",
    backup && `The old one${hostId ? ` (${hostId})` : ""} is kept in ${backup}, secret included.`,
    urls
      ? `Start the agent to register with ${urls.join(", ")} as a new host, or add --join to use a token.`
      : "Start the agent with --join and a string from `muster token create`.",
  ];
  for (const line of lines) if (line) print(escapeControls(line));
}
