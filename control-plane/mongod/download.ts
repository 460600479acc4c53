// `node download.js VERSION FOLDER` puts MongoDB's own build of mongod in FOLDER. It is a program of its own because
// the library prints its progress and cannot be cancelled.
import { rename } from "node:fs/promises";
import { join } from "node:path";
import { DryMongoBinary } from "mongodb-memory-server-core/lib/util/DryMongoBinary.js";
import { MongoBinaryDownload } from "mongodb-memory-server-core/lib/util/MongoBinaryDownload.js";
import { messageOf } from "../../schemas/errors.ts";

const [version, downloadDir] = process.argv.slice(2) as [string, string];

try {
  const options = await DryMongoBinary.generateOptions({ version, downloadDir });
  // MongoDB has no Arm build for Debian, and so none for Raspberry Pi OS. Ubuntu's needs the same libraries.
  if (process.arch === "arm64" && options.os && "dist" in options.os && options.os.dist === "debian") {
    options.os = { os: "linux", dist: "ubuntu", release: "22.04" };
  }
  const download = new MongoBinaryDownload({ ...options, version, downloadDir, checkMD5: true });
  await rename(await download.getMongodPath(), join(downloadDir, "mongod"));
} catch (error) {
  // Later lines give advice on the library's own API.
  console.error(messageOf(error).split("\n", 2).join(" "));
  process.exitCode = 1;
}
