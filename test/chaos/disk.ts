import { execFileSync } from "node:child_process";
import { appendFileSync, mkdtempSync, rmSync, statfsSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const SIZE = "16g";
const BLOCK = Buffer.alloc(2 ** 16);

const mounted: string[] = [];
process.on("exit", () => {
  for (const path of mounted) {
    execFileSync("umount", ["--lazy", path]);
    rmSync(path, { recursive: true });
  }
});

/** A file system of its own, which can be filled. The suite runs in a mount namespace, where anyone may make one. */
export function newDisk() {
  const path = mkdtempSync(join(tmpdir(), "muster-disk-"));
  const mount = (options) => execFileSync("mount", ["-t", "tmpfs", "-o", options, "tmpfs", path], { stdio: "pipe" });
  mount(`size=${SIZE}`);
  mounted.push(path);
  const filler = join(path, "filler");
  let timer: NodeJS.Timeout;

  function takeAllSpace() {
    try {
      for (;;) appendFileSync(filler, BLOCK);
    } catch (error) {
      if (error.code !== "ENOSPC") throw error;
    }
  }

  return {
    path,
    /** Like a runaway log, it also takes whatever is freed meanwhile. The disk shrinks first, to spare memory. */
    fill() {
      const { blocks, bfree, bsize } = statfsSync(path);
      mount(`remount,size=${(blocks - bfree) * bsize + 2 ** 27}`);
      takeAllSpace();
      timer = setInterval(takeAllSpace, 50);
    },
    free() {
      clearInterval(timer);
      rmSync(filler);
      mount(`remount,size=${SIZE}`);
    },
  };
}
