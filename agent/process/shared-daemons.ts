import type { AgentConfig } from "../config/schema.ts";

const ADB_SERVER = "adb fork-server";
/** No command matches this, since each ends in a space. */
const NOTHING = "^none$";

function patternOf(daemon: string): string {
  const [name, ...args] = daemon.split(/ +/).map((word) => word.replace(/[\\^$.*+?()[{|]/g, "\\$&"));
  // A script's name follows its interpreter's.
  return `^([^ ]* )?([^ ]*/)?${name} ${args.map((word) => `(.* )?${word} `).join("")}`;
}

/** Matches the command of a daemon that may outlive an attempt. It means the same to JavaScript and to `grep -E`. */
export function daemonPattern({ shared_daemons, share_adb = true }: AgentConfig): string {
  return [...(share_adb ? [ADB_SERVER] : []), ...shared_daemons].map(patternOf).join("|") || NOTHING;
}
