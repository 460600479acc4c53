import { createHash } from "node:crypto";
import { openSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { Hono } from "hono";
import { MusterError } from "../../schemas/errors.ts";
import { archivePath, installerPath, RELEASE_PATH } from "../../schemas/protocol/install-line.ts";
import { packageFolder, release } from "../../system/version.ts";

const FOLDER = join(packageFolder, "dist/release");

const installer = readFileSync(join(FOLDER, "install.sh"), "utf8").replaceAll("@SHA256@", release.sha256);

export const installerSha256 = createHash("sha256").update(installer).digest("hex");

/** Hands out the build that this server runs. It holds no secret, and a new host has no credential to ask with. */
export function releaseRoutes(): Hono {
  // Opened now, since a new build may replace the file while this server runs.
  const descriptor = openSync(join(FOLDER, "archive.br"), "r");
  let archive: Uint8Array<ArrayBuffer> | undefined;
  return new Hono()
    .get(RELEASE_PATH, (context) => context.json(release))
    .get(installerPath(installerSha256), (context) => context.text(installer))
    .get(archivePath(release.sha256), (context) => {
      archive ??= readFileSync(descriptor);
      return context.body(archive, 200, { "content-type": "application/octet-stream" });
    })
    .get(installerPath("*"), () => {
      throw new MusterError("not_found", `This server hands out only its own build, ${release.version}.`);
    });
}
