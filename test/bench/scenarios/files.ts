import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { digestFile, downloadFile, uploadFile } from "../../../client/files/transfer.ts";
import { taskFilePath, uploadPath } from "../../../schemas/protocol/http.ts";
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

  const upload = await muster.measure("upload", amount, () => uploadFile(server, uploadPath(image.sha256), original));
  const { task_id } = await muster.admin.request("tasks/submit", {
    action: ACTION,
    selector: "board",
    files: { image },
  });
  const download = await muster.measure("download", amount, () =>
    downloadFile(server, taskFilePath(task_id, image.sha256), copy, image),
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
