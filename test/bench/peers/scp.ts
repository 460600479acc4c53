import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { digestFile } from "../../../client/files/digest.ts";
import { finished, freePort, tempDir } from "../../support/process.ts";
import type { Peer } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { startProgram } from "../harness/programs.ts";

const SSHD = "/usr/sbin/sshd";

/** An sshd where Muster's server would be. Each file is pushed to it, and then pulled from it. */
export const twoScpHops = (files: string[]): Peer => ({
  name: "Two hops of scp",
  missing: () => (existsSync(SSHD) ? undefined : "apt-get install openssh-server openssh-client"),
  async run(_bench, scope) {
    const [folder, port] = [tempDir(), await freePort()];
    const [key, config, middle, end] = ["key", "config", "middle", "end"].map((name) => join(folder, name));
    execFileSync("ssh-keygen", ["-q", "-t", "ed25519", "-N", "", "-f", key]);
    // As root, sshd needs this folder, which its service would make.
    if (process.getuid() === 0) mkdirSync("/run/sshd", { recursive: true });
    const settings = [`AuthorizedKeysFile ${key}.pub`, "StrictModes no", "PasswordAuthentication no", "PidFile none"];
    writeFileSync(
      config,
      [...settings, "Subsystem sftp internal-sftp", `ListenAddress 127.0.0.1:${port}\n`].join("\n"),
    );
    await startProgram(scope, SSHD, ["-D", "-e", "-f", config, "-h", key]).waitFor("Server listening");
    const options = [`UserKnownHostsFile=${folder}/known`, "StrictHostKeyChecking=accept-new", "BatchMode=yes"];
    const flags = ["-F", "none", "-i", key, "-P", `${port}`, ...options.flatMap((option) => ["-o", option])];
    async function scp(from: string, to: string): Promise<void> {
      const { code, stderr } = await finished(startProgram(scope, "scp", [...flags, from, to]));
      assert.equal(code, 0, stderr);
    }
    const unsent = [...files];
    return medianOf(files.length, async () => {
      const file = unsent.pop();
      const ms = await timed(() => scp(file, `127.0.0.1:${middle}`).then(() => scp(`127.0.0.1:${middle}`, end)));
      assert.deepEqual(await digestFile(end), await digestFile(file));
      return ms;
    });
  },
});
