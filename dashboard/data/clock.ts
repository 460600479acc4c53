import { ignoring, isProblem } from "../../system/bugs.ts";
import { call, session } from "./api.ts";

const SYNC_EVERY_MS = 60_000;
/** An answer that took longer says too little about when it was made. */
const SLOWEST_ANSWER_MS = 5000;

let offsetMs = 0;

/** The time by the server's clock, which all the times that it gives are on. */
export function serverNow(): number {
  return Date.now() + offsetMs;
}

async function sync(): Promise<void> {
  if (!session.peek()) return;
  const askedAt = Date.now();
  const info = await call("server/info", {}).catch(ignoring(isProblem));
  const tookMs = Date.now() - askedAt;
  if (info && tookMs < SLOWEST_ANSWER_MS) offsetMs = Date.parse(info.time) - askedAt - tookMs / 2;
}

session.subscribe(() => void sync());
setInterval(() => document.hidden || void sync(), SYNC_EVERY_MS);
