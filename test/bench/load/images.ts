// Pairs of images: one build, and the next.
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { appendFileSync, cpSync, lstatSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { tempDir } from "../../support/process.ts";

/** Folders that each hold one file, named `image`. */
export type Builds = [string, string];

function saved(...contents: Buffer[]): Builds {
  return contents.map((content) => {
    const folder = tempDir();
    writeFileSync(join(folder, "image"), content, { flush: true });
    return folder;
  }) as Builds;
}

/** Half random and half zeros, and then with 1 KB inserted. */
export function withInsertion(bytes: number): Builds {
  const first = Buffer.concat([randomBytes(bytes / 2), Buffer.alloc(bytes / 2)]);
  return saved(first, Buffer.concat([first.subarray(0, bytes / 4), randomBytes(1000), first.subarray(bytes / 4)]));
}

/** Random, and then with 1% overwritten in 40 places. */
export function withOnePercentChanged(bytes: number): Builds {
  const first = randomBytes(bytes);
  const second = Buffer.from(first);
  for (let place = 0; place < 40; place++)
    randomBytes(Math.floor(bytes / 4000)).copy(second, Math.floor((place * bytes) / 40));
  return saved(first, second);
}

/** This machine's own programs and libraries in ext4, and then rebuilt with one file added and one changed. */
export function rootFileSystems(bytes: number): Builds {
  const tree = tempDir();
  for (const [folder, share] of [
    ["/usr/bin", 0.25],
    ["/usr/lib", 0.25],
    ["/usr/share", 0.1],
  ] as const) {
    let room = bytes * share;
    function filter(path: string): boolean {
      const stats = lstatSync(path);
      const size = Math.max(stats.size, 4096);
      if (!(stats.mode & 0o004) || stats.isSymbolicLink() || size > Math.min(room, bytes / 20)) return false;
      room -= size;
      return true;
    }
    cpSync(folder, join(tree, folder), { recursive: true, filter });
  }
  function build(version: number): string {
    const folder = tempDir();
    appendFileSync(join(tree, "usr/lib/os-release"), `BUILD_ID=${version}\n`);
    writeFileSync(join(tree, `usr/bin/application-${version}`), randomBytes(50_000));
    const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
    execFileSync("mke2fs", ["-q", "-t", "ext4", "-b", "4096", "-d", tree, join(folder, "image"), `${bytes / 1024}k`], {
      env,
    });
    return folder;
  }
  return [build(1), build(2)];
}
