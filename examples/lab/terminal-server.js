import { once } from "node:events";
import { existsSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { sendOrDrop, startProgram } from "./programs.js";

const FIRST_PORT = 7001;

async function until(condition, what) {
  for (let tries = 0; tries < 600; tries++) {
    if (await condition()) return;
    await sleep(100);
  }
  throw new Error(`Gave up waiting for ${what}.`);
}

/** A serial cable: a pty that stays while the board is off. */
async function plugIn(board, folder) {
  const stdio = ["pipe", "pipe", "inherit"];
  const socat = startProgram(["socat", "STDIO", `PTY,link=${board.name},rawer`], { cwd: folder, stdio });
  socat.stdout.on("data", (bytes) => board.write("console", bytes));
  board.on("console", (bytes) => sendOrDrop(socat.stdin, bytes));
  await until(() => existsSync(join(folder, board.name)), `the pty of ${board.name}`);
}

/** Unlike a real port, a pty keeps what arrives while it is closed. This client keeps it open, and discards. */
function discard(ip, port) {
  const connected = () => once(connect(port, ip).resume(), "connect").catch(() => false);
  return until(connected, `ser2net to listen on ${ip}:${port}`);
}

/** Runs ser2net with `config`, which names each board's pty in `folder`. */
export async function startTerminalServer(ip, boards, config, folder) {
  await Promise.all(boards.map((board) => plugIn(board, folder)));
  const argv = ["/usr/sbin/ser2net", "-n", "-u", "-c", config];
  const { stderr } = startProgram(argv, { cwd: folder, stdio: ["ignore", "ignore", "pipe"] });
  // It complains wherever Avahi is not running, although no port is advertised.
  createInterface(stderr).on("line", (line) => line.includes("mdns") || console.error(`ser2net: ${line}`));
  await Promise.all(boards.map((_, index) => discard(ip, FIRST_PORT + index)));
}
