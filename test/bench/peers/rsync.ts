import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { finished, freePort, tempDir, until } from "../../support/process.ts";
import { startProgram } from "../harness/programs.ts";
import type { Scope } from "../harness/scope.ts";

export const missingRsync = (): string | undefined =>
  spawnSync("rsync", ["--version"]).error ? "apt-get install rsync" : undefined;

async function isListening(port: number): Promise<boolean> {
  const socket = connect(port, "127.0.0.1");
  const [outcome] = await Promise.allSettled([once(socket, "connect")]);
  socket.destroy();
  return outcome.status === "fulfilled";
}

/**
 * An rsync daemon where Muster's server would be. The function that this returns pushes a folder to it over one link and
 * pulls that over the other, and resolves with where it arrived. There is no SSH, so rsync pays for no encryption.
 */
export async function startRsync(scope: Scope, links): Promise<(folder: string) => Promise<string>> {
  const [middle, end, config, port] = [tempDir(), tempDir(), join(tempDir(), "rsyncd.conf"), await freePort()];
  const user = process.getuid() === 0 ? "uid = 0\ngid = 0\n" : "";
  writeFileSync(config, `use chroot = no\nreverse lookup = no\n${user}[files]\npath = ${middle}\nread only = no\n`);
  const flags = [`--config=${config}`, "--address=127.0.0.1", `--port=${port}`, "--log-file=/dev/null"];
  startProgram(scope, "rsync", ["--daemon", "--no-detach", ...flags]);
  await until(() => isListening(port));
  const urlOf = async (link) => `rsync://127.0.0.1:${await link.listen({ host: "127.0.0.1", port })}/files/`;
  const [first, second] = [await urlOf(links[0]), await urlOf(links[1])];
  return async (folder) => {
    for (const ends of [
      [`${folder}/`, first],
      [second, `${end}/`],
    ]) {
      const { code, stderr } = await finished(startProgram(scope, "rsync", ["-rz", "--ignore-times", ...ends]));
      assert.equal(code, 0, stderr);
    }
    return end;
  };
}
