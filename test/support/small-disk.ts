// Really full file systems. Each is a tmpfs in a mount namespace of its own, which takes root.
import { appendFileSync, mkdirSync, rmSync, statfsSync } from "node:fs";
import { join } from "node:path";
import { MAIN, spawnProgram, tempDir } from "./process.ts";

export const MIB = 2 ** 20;
const BLOCK = Buffer.alloc(2 ** 16);

export async function smallDisk(t, mebibytes) {
  const path = tempDir();
  const script = 'mount --no-mtab -t tmpfs -o "size=$1m,nr_inodes=1000" tmpfs "$2" && echo mounted && exec cat';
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

  function untilFull(take) {
    try {
      mkdirSync(outside("filler"), { recursive: true });
      for (;;) take();
    } catch (error) {
      if (error.code !== "ENOSPC") throw error;
    }
  }
  const fill = () => untilFull(() => appendFileSync(outside("filler/blocks"), BLOCK));
  let files = 0;
  function fillWithFiles() {
    fill();
    untilFull(() => appendFileSync(outside(`filler/${files++}`), ""));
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
    /** Like a runaway program, this takes the inodes too, and whatever is freed later. */
    keepFull() {
      fillWithFiles();
      refilling = setInterval(fillWithFiles, 5);
    },
    free() {
      clearInterval(refilling);
      rmSync(outside("filler"), { recursive: true });
    },
  };
}
