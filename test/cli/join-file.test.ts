import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { readJoinFile } from "../../cli/agent/join-file.ts";
import { installLine } from "../../schemas/protocol/install-line.ts";
import { tempDir } from "../support/process.ts";

test("an install line serves as a join file, also with sudo or with a web page's spaces", async (t) => {
  const [fingerprint, token] = ["ab".repeat(32), `mustertoken_${"x".repeat(43)}`];
  const line = installLine("cd".repeat(32), `muster://lab.invalid:8883/${fingerprint}/${token}`);
  for (const text of [line, `sudo ${line}\r\n`, line.replaceAll(" ", "\u00a0")]) {
    const path = join(tempDir(), "muster-join.txt");
    writeFileSync(path, text);
    t.deepEqual(await readJoinFile(path), { server: { urls: ["mqtts://lab.invalid:8883"], fingerprint }, token });
  }
});
