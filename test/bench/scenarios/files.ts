import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { digestFile } from "../../../client/files/digest.ts";
import { Download } from "../../../client/files/download.ts";
import { Upload } from "../../../client/files/upload.ts";
import { tempDir } from "../../support/process.ts";
import type { Scenario } from "../harness/bench.ts";
import { startMuster } from "../harness/muster.ts";
import { ACTION } from "../load/host.ts";
import { gridFs } from "../peers/stores.ts";

export const files: Scenario = async (bench, scope) => {
  const muster = await startMuster(bench, scope);
  const [original, copy] = [join(tempDir(), "image"), join(tempDir(), "copy")];
  // Random bytes, since MongoDB compresses what it stores.
  writeFileSync(original, randomBytes(bench.sizes.fileBytes), { flush: true });
  const image = await digestFile(original);
  const amount = { count: image.size / 2 ** 20, unit: "MiB/s" };
  const server = await muster.admin.httpEndpoint();
  const once = (attempt) => attempt(server);

  const upload = await muster.measure("upload", amount, () => new Upload([{ ...image, path: original }]).run(once));
  const { task_id } = await muster.admin.request("tasks/submit", {
    action: ACTION,
    selector: "board",
    files: { image },
  });
  const download = await muster.measure("download", amount, () =>
    new Download([{ ...image, path: copy }], { taskId: task_id }).run(once),
  );
  assert.deepEqual(await digestFile(copy), image);

  for (const [direction, figure] of [
    ["upload", upload],
    ["download", download],
  ] as const) {
    bench.report(`A file of ${amount.count} MiB: ${direction}`, figure, {
      with: await bench.peer(gridFs(direction, original, amount)),
      atLeast: 0.5,
    });
  }
};
