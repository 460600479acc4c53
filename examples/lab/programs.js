import { spawn } from "node:child_process";

/** Starts a program that ends with this process, even if this is killed. Ctrl-C on a terminal does not reach it. */
export function startProgram(argv, { signal = "KILL", ...options }) {
  return spawn("setpriv", ["--pdeathsig", signal, ...argv], { detached: true, ...options });
}

/** A wire has no memory: what nobody takes is lost, and the sender never waits. */
export function sendOrDrop(stream, bytes) {
  if (stream?.writable && stream.writableLength < 2 ** 20) stream.write(bytes);
}
