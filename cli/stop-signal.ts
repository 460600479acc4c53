/** Aborts at the first SIGINT, SIGTERM or SIGHUP, so that a long-running command can stop cleanly. */
export function stopSignal(): AbortSignal {
  const stop = new AbortController();
  // Repeats are swallowed too: under npm, one Ctrl-C arrives both from the terminal and from npm.
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) process.on(signal, () => stop.abort());
  return stop.signal;
}
