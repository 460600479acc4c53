/** A handler for `.catch` that ignores this signal's abort, as its reason or as Node's AbortError, and nothing else. */
export function ignoreAbort(signal: AbortSignal): (error: unknown) => undefined {
  return (error) => {
    if (signal.aborted && (error === signal.reason || (error as Error | null)?.name === "AbortError")) return undefined;
    throw error;
  };
}
