import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { constants, openSync, writeFileSync, writeSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import type { Readable } from "node:stream";
import { ReadStream } from "node:tty";
import { freePort, MAIN, tempDir, until } from "../support/process.ts";
import { fakeMachine, hardware } from "../support/sysfs.ts";
import type { Peer, Scenario } from "./harness/bench.ts";
import { programVersion } from "./harness/machine.ts";
import { type Figure, measure, medianOf, timed } from "./harness/meter.ts";
import { type Muster, startMuster } from "./harness/muster.ts";
import { benchPath, startProgram } from "./harness/programs.ts";
import type { Scope } from "./harness/scope.ts";

const BAUD = 921_600;
/** With a start bit and a stop bit. */
const BYTES_A_SECOND = BAUD / 10;
const ADDED_MS = 2;

/** One byte at a time, each sent when the last has come back. The first fifth warms up. */
async function echoTime(port: Readable, write: (byte: Buffer) => unknown, samples: number): Promise<Figure> {
  async function sample(): Promise<number> {
    const byte = randomBytes(1);
    let echo;
    const ms = await timed(async () => {
      write(byte);
      [echo] = await once(port, "data");
    });
    assert.deepEqual(echo, byte, "the echo differs");
    return ms;
  }
  await medianOf(Math.ceil(samples / 4), sample);
  return medianOf(samples, sample);
}

async function directEcho(path: string, samples: number): Promise<Figure> {
  const descriptor = openSync(path, constants.O_RDWR | constants.O_NOCTTY);
  const port = new ReadStream(descriptor);
  return echoTime(port, (byte) => writeSync(descriptor, byte), samples).finally(() => port.destroy());
}

/** Plain TCP with no server between, and without the delay in which ser2net gathers bytes by default. */
function ser2net(path: string, samples: number): Peer {
  return {
    name: "ser2net",
    missing: () => (programVersion("ser2net", "-v") ? undefined : "apt-get install ser2net"),
    async run(_, scope) {
      const [port, config] = [await freePort(), join(tempDir(), "ser2net.yaml")];
      const lines = [
        "connection: &echo",
        `  accepter: tcp(nodelay),127.0.0.1,${port}`,
        `  connector: serialdev,${path},${BAUD}n81,local`,
        "  options: { chardelay: false }",
      ];
      writeFileSync(config, `${lines.join("\n")}\n`);
      startProgram(scope, "ser2net", ["-n", "-u", "-c", config]);
      const tcp = await until(async () => {
        const attempt = connect({ host: "127.0.0.1", port, noDelay: true });
        return (await once(attempt, "connect").catch(() => false)) && attempt;
      }, "ser2net to listen");
      scope.defer(() => tcp.on("error", () => {}).destroy());
      // It throws away what arrives while it is opening the port, so wait until it answers, and for stragglers.
      let heard = "";
      const listen = (data: Buffer): string => (heard += data);
      tcp.on("data", listen);
      await until(() => tcp.write("?") && heard, "ser2net to open the port");
      tcp.write("!");
      await until(() => heard.endsWith("!"), "ser2net's echo");
      return echoTime(tcp.off("data", listen), (byte) => tcp.write(byte), samples);
    },
  };
}

/** The real agent, with an adapter for each pty. Their serial numbers count from S0. */
async function startAgent(scope: Scope, { admin }: Muster, ptys: string[]) {
  const machine = fakeMachine();
  for (const [index, pty] of ptys.entries())
    machine.plug(`${index + 1}`, hardware.ft232(`S${index}`), { wires: [pty] });
  const config = join(tempDir(), "agent.yaml");
  writeFileSync(config, JSON.stringify({ uart: { baud: BAUD }, actions: [{ name: "reserve", builtin: "reserve" }] }));
  const { join: joinString } = await admin.request("tokens/create", {});
  const flags = [`--state-dir=${tempDir()}`, `--config=${config}`, `--join=${joinString}`];
  const program = startProgram(scope, process.execPath, [MAIN, "agent", ...flags], { env: machine.env });
  await program.waitFor("is online");
  return program;
}

async function openConsole({ admin }: Muster, index: number) {
  let open = false;
  const board = await admin.reserve({ selector: `serial=S${index}` });
  const serial = await board.console({
    onNotice: (notice) => (open = notice.type === "port" && notice.state === "open"),
  });
  await until(() => open, "the port to open");
  return serial;
}

export const consoles: Scenario = async (bench, scope) => {
  const { echoes, count, seconds } = bench.sizes.consoles;
  const expected = randomBytes(BYTES_A_SECOND * seconds);
  const source = join(tempDir(), "output");
  writeFileSync(source, expected);
  const terms = [count, BYTES_A_SECOND, seconds].map(String);
  const boards = startProgram(scope, "python3", [benchPath("load/uarts.py"), ...terms, source], { stdio: "pipe" });
  const ptys: string[] = JSON.parse((await boards.waitFor(/^\[.*\]$/m))[0]);
  const muster = await startMuster(bench, scope);
  const agent = await startAgent(scope, muster, ptys);

  const direct = await directEcho(ptys[0], echoes);
  const peerResult = await bench.peer(ser2net(ptys[0], echoes));
  const echoing = await openConsole(muster, 0);
  const relayed = await muster.phase("console-echo", () => echoTime(echoing, (byte) => echoing.write(byte), echoes));
  bench.report("A byte's echo through a console, median", relayed, { with: peerResult });
  bench.report(
    "What that adds to the pty's own echo",
    { value: relayed.value - direct.value, unit: "ms" },
    { atMost: ADDED_MS },
  );

  const viewers = await Promise.all(
    Array.from({ length: count }, async (_, index) => {
      const viewer = { bytes: 0, intact: true };
      (await openConsole(muster, index + 1)).on("data", (data: Buffer) => {
        viewer.intact &&= data.equals(expected.subarray(viewer.bytes, viewer.bytes + data.length));
        viewer.bytes += data.length;
      });
      return viewer;
    }),
  );
  const total = count * expected.length;
  const received = (): number => viewers.reduce((sum, { bytes }) => sum + bytes, 0);
  const pids = { muster: muster.program.child.pid, agent: agent.child.pid };
  const rate = await muster.phase("consoles", () =>
    measure(pids, { count: total / 1000, unit: "kB/s" }, async () => {
      boards.child.stdin.write("\n");
      const [, dropped] = await boards.waitFor(/dropped (\d+)/);
      await until(() => received() >= total - Number(dropped), "all the output that the ptys took");
    }),
  );
  bench.report(`${count} consoles at ${BAUD.toLocaleString("en")} baud for ${seconds} s`, rate);
  bench.report("Bytes that they lost", { value: total - received(), unit: "B" }, { atMost: 0 });
  assert.ok(received() < total || viewers.every(({ intact }) => intact), "some output was changed");
};
