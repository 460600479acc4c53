import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { finished, freePort, spawnProgram, until } from "../../support/process.ts";
import { folderWith } from "../../support/pytest.ts";
import type { Peer } from "../harness/bench.ts";
import type { Figure } from "../harness/meter.ts";
import { startProgram } from "../harness/programs.ts";

/** The steps that labgrid's manual gives for a CI job. */
const JOB = `set -e
variables=$(labgrid-client reserve --wait --shell "$0")
eval "$variables"
labgrid-client -p + lock
"$@"
labgrid-client -p + unlock
labgrid-client cancel-reservation`;

export interface Lab {
  /** Gives a line for each place. */
  list(): Promise<string[]>;
  reserve(tag: string, ...command: string[]): Promise<unknown>;
}

/** A coordinator with a place for each set of tags, and an exporter with a serial port for each place. */
export const labgrid = (tags: Record<string, string>[], time: (lab: Lab) => Promise<Figure>): Peer => ({
  name: "labgrid",
  missing: () => (spawnSync("labgrid-coordinator", ["--help"]).status === 0 ? undefined : "pipx install labgrid"),
  async run(_bench, scope) {
    const each = (entry: (name: string, slot: number) => object): string =>
      JSON.stringify(Object.fromEntries(tags.map((_, slot) => [`b${slot}`, entry(`b${slot}`, slot)])));
    const cwd = folderWith({
      "places.yaml": each((group, slot) => ({ tags: tags[slot], matches: [{ exporter: "*", group, cls: "*" }] })),
      // No job opens its port.
      "exporter.yaml": each(() => ({ NetworkSerialPort: { host: "127.0.0.1", port: 1 } })),
    });
    const address = `127.0.0.1:${await freePort()}`;
    const options = { cwd, env: { LG_COORDINATOR: address } };
    await startProgram(scope, "labgrid-coordinator", ["--listen", address], options).waitFor("Coordinator ready");
    startProgram(scope, "labgrid-exporter", ["--coordinator", address, "exporter.yaml"], options);
    async function linesOf(program: string, ...args: string[]): Promise<string[]> {
      const { code, stdout, stderr } = await finished(spawnProgram(program, args, options));
      assert.equal(code, 0, stderr);
      return stdout.split("\n").filter(Boolean);
    }
    await until(async () => (await linesOf("labgrid-client", "resources")).length === tags.length, "the exporter");
    const figure = await time({
      list: () => linesOf("labgrid-client", "places"),
      reserve: (tag, ...command) => linesOf("sh", "-c", JOB, tag, ...command),
    });
    assert.deepEqual(await linesOf("labgrid-client", "places", "--acquired"), []);
    return figure;
  },
});
