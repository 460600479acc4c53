import { type Duplex, PassThrough } from "node:stream";
import type { DeclaredDevice } from "../config/schema.ts";

export const simulatedBoards: DeclaredDevice[] = ["sim-1", "sim-2"].map((name) => ({ name, driver: "simulated" }));

/** The SHA-256 of each board's firmware, by the board's name. It lasts as long as the agent's process. */
const flashed = new Map<string, string>();

export function flashSimulatedBoard(boardName: string, sha256: string): void {
  flashed.set(boardName, sha256);
}

/** The console of a board that exists only in this process. Like many real ones, it boots when its port is opened. */
export function openSimulatedPort(boardName: string): Duplex {
  const echo = new PassThrough();
  const firmware = flashed.get(boardName) ?? "none";
  echo.write(`Muster simulated board ${boardName}\r\nfirmware: ${firmware}\r\nboot: ok\r\nready\r\n`);
  return echo;
}
