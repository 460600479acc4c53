import { type Duplex, PassThrough } from "node:stream";
import type { DeclaredDevice } from "../config/schema.ts";

export const simulatedBoards: DeclaredDevice[] = ["sim-1", "sim-2"].map((name) => ({ name, driver: "simulated" }));

/** The console of a board that exists only in this process. Like many real ones, it boots when its port is opened. */
export function openSimulatedPort(boardName: string): Duplex {
  const echo = new PassThrough();
  echo.write(`Muster simulated board ${boardName}\r\nboot: ok\r\nready\r\n`);
  return echo;
}
