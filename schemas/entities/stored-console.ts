// The dashboard uses these, so this file must not import zod.

/** What a device's default port is called in a reservation's log. */
export const DEFAULT_CONSOLE = "console";
/** How many of its device's ports a reservation follows. */
export const MOST_CONSOLES = 16;

export function consoleFileName(port: string): string {
  return port === DEFAULT_CONSOLE ? "console.log" : `console-${port}.log`;
}
