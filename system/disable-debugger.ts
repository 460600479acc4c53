/**
 * Node answers SIGUSR1 by opening its debugger on loopback, unless the signal has a listener. Before Linux 6.12 a
 * sandboxed program can send it, and would then run its own code in this process.
 */
export function keepInspectorClosed(): void {
  if (process.platform !== "win32") process.on("SIGUSR1", () => undefined);
}
