// Really full file systems. Each is a tmpfs in a mount namespace of its own, which takes root.
import { appendFileSync, rmSync, statfsSync } from "node:fs";
import { join } from "node:path";
import { MAIN, spawnProgram, tempDir } from "./process.ts";

export const MIB = 2 ** 20;
const BLOCK = Buffer.alloc(2 ** 16);

export async function smallDisk(t, mebibytes) {
  const path = tempDir();
  const script = 'mount --no-mtab -t tmpfs -o "size=$1m" tmpfs "$2" && echo mounted && exec cat';
  const holder = spawnProgram("unshare", ["--mount", "sh", "-c", script, "sh", `${mebibytes}`, path], {
    stdio: "pipe",
  });
  t.teardown(() => holder.stop("SIGKILL"));
  await holder.waitFor("mounted");
  const inNamespace = (argv, options?) =>
    spawnProgram("nsenter", [`--target=${holder.child.pid}`, "--mount", ...argv], options);
  /** How this process reaches a file on the disk. */
  const outside = (...names) => join(`/proc/${holder.child.pid}/root`, path, ...names);
  let refilling: NodeJS.Timeout | undefined;
  t.teardown(() => clearInterval(refilling));

  function fill() {
    try {
      for (;;) appendFileSync(outside("filler"), BLOCK);
    } catch (error) {
      if (error.code !== "ENOSPC") throw error;
    }
  }

  return {
    /** Where the programs that `spawn` starts see it. */
    path,
    outside,
    spawn(argv, options?) {
      const program = inNamespace(argv, options);
      t.teardown(() => program.stop("SIGKILL"));
      return program;
    },
    musterCommand: (args) => [process.execPath, MAIN, ...args],
    freeBytes: () => statfsSync(outside()).bavail * statfsSync(outside()).bsize,
    fill,
    /** Like a runaway log, this also takes whatever is freed later. */
    keepFull() {
      fill();
      refilling = setInterval(fill, 5);
    },
    free() {
      clearInterval(refilling);
      rmSync(outside("filler"));
    },
  };
}
