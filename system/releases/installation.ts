import * as fs from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { tryIgnoringCodes } from "../try.ts";

export const COMMAND = "dist/cli/main.js";

/**
 * The links that say which release is which. An upgrade renames one link from `next` to `trial`, and then to `current`
 * or `rejected`. A rename happens whole or not at all, and needs no free space.
 */
export type Link = "current" | "next" | "trial" | "rejected";

export const UPGRADE_LINKS = ["next", "trial", "rejected"] as const;

/** What the install line makes in PREFIX/lib/muster: a folder for each release, and links to them. */
export class Installation {
  readonly home: string;

  constructor(home: string) {
    this.home = home;
  }

  /** Where the install line puts Muster for this user. */
  static forThisUser(): Installation {
    const prefix = process.env.MUSTER_PREFIX || (process.getuid?.() === 0 ? "/usr/local" : join(homedir(), ".local"));
    return new Installation(resolve(prefix, "lib/muster"));
  }

  /** Undefined for a package that npm installed, or a checkout. */
  static holding(packageFolder: string): Installation | undefined {
    const held = /\/releases\/[^/]+\+[0-9a-f]{12}$/.test(packageFolder);
    return held ? new Installation(dirname(dirname(packageFolder))) : undefined;
  }

  folderOf(version: string): string {
    return join(this.home, "releases", version);
  }

  pathOf(link: Link): string {
    return join(this.home, link);
  }

  versionAt(link: Link): string | undefined {
    return tryIgnoringCodes(["ENOENT"], () => basename(fs.readlinkSync(this.pathOf(link))));
  }

  /** Tells this link from every earlier one of its name. */
  stampOf(link: Link): string | undefined {
    const stats = fs.lstatSync(this.pathOf(link), { throwIfNoEntry: false });
    return stats && `${link} ${this.versionAt(link)} ${stats.mtimeMs}`;
  }

  /** The version that the agent should be running. */
  get active(): string | undefined {
    return this.versionAt("trial") ?? this.versionAt("current");
  }

  get upgrading(): boolean {
    // In the order of the renames, so that one which happens meanwhile is not missed.
    return UPGRADE_LINKS.some((link) => this.versionAt(link));
  }

  point(link: Link, version: string): void {
    const draft = join(this.home, "draft");
    fs.rmSync(draft, { force: true });
    fs.symlinkSync(join("releases", version), draft);
    fs.renameSync(draft, this.pathOf(link));
    this.#sync();
  }

  rename(from: Link, to: Link): void {
    fs.renameSync(this.pathOf(from), this.pathOf(to));
    this.#sync();
  }

  unlink(link: Link): void {
    tryIgnoringCodes(["ENOENT"], () => fs.unlinkSync(this.pathOf(link)));
    this.#sync();
  }

  /** Deletes the releases that no link leads to, apart from these. */
  prune(...spared: string[]): void {
    const kept = [...spared, ...(["current", ...UPGRADE_LINKS] as const).map((link) => this.versionAt(link))];
    for (const version of fs.readdirSync(join(this.home, "releases"))) {
      if (!kept.includes(version)) fs.rmSync(this.folderOf(version), { recursive: true, force: true });
    }
  }

  #sync(): void {
    const folder = fs.openSync(this.home, "r");
    try {
      fs.fsyncSync(folder);
    } finally {
      fs.closeSync(folder);
    }
  }
}
