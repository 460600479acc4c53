import { existsSync, mkdirSync, realpathSync, symlinkSync } from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { shellWord } from "../../schemas/text.ts";
import { isSystemError } from "../../system/bugs.ts";
import { cFunction } from "../../system/libc.ts";
import { COMMAND, Installation, UPGRADE_LINKS } from "../../system/releases/installation.ts";
import { tryIgnoring } from "../../system/try.ts";
import { packageFolder, version } from "../../system/version.ts";
import { print, printToStderr } from "../terminal.ts";
import type { AgentFlags } from "./flags.ts";

function requireNativeCode(): void {
  try {
    cFunction("int getpid()");
  } catch (cause) {
    throw new Problem(
      `The prebuilt agent does not run on this machine (${process.platform} on ${process.arch}). It needs Linux on ` +
        "x64 or arm64, or on armhf with glibc. Elsewhere, install Muster with npm. No token was spent.",
      { cause },
    );
  }
}

/** Returns how to run the command. Another `muster`, which may well be a server's, is neither replaced nor hidden. */
function linkCommand(installation: Installation): string {
  const target = join(installation.pathOf("current"), COMMAND);
  const link = join(installation.home, "../../bin/muster");
  const searched = (process.env.PATH ?? "").split(delimiter).map((folder) => join(folder, "muster"));
  const found = [link, ...searched].filter((path) => existsSync(path));
  const other = found.find((path) => realpathSync(path) !== realpathSync(target));
  if (other) {
    printToStderr(
      `${other} is another copy of Muster, and is left as it is. To replace it, remove it and repeat this.`,
    );
    return shellWord(target);
  }
  tryIgnoring(isSystemError, () => {
    mkdirSync(dirname(link), { recursive: true });
    symlinkSync(target, link);
  });
  if (searched.some((path) => existsSync(path))) return "muster";
  return shellWord(existsSync(link) ? link : target);
}

/** Makes this release the current one, and calls off any upgrade. Returns how to run it. */
function activate(installation: Installation): string {
  try {
    const previous = installation.versionAt("current");
    for (const link of UPGRADE_LINKS) installation.unlink(link);
    installation.point("current", version);
    // A command that is running may yet load parts of the previous release.
    if (previous && previous !== version) installation.prune(previous);
  } catch (cause) {
    throw new Problem(`Cannot write to ${installation.home} (${messageOf(cause)}). Free some space there.`, { cause });
  }
  const command = linkCommand(installation);
  print(`Muster ${version} is installed. Run it as: ${command}`);
  return command;
}

/** The last step of the install line, run from the release that it has unpacked. With no join string, there is no agent. */
export async function setup(flags: AgentFlags): Promise<void> {
  const installation = Installation.holding(packageFolder);
  if (!installation) throw new Problem("Only the install line runs this. Get that from `muster token create`.");
  if (!flags.join) return void activate(installation);
  requireNativeCode();
  const mayBeService = existsSync("/run/systemd/system") && !process.env.MUSTER_PREFIX;
  if (mayBeService && process.getuid?.() === 0) {
    // Programs that the install starts need no token.
    delete process.env.MUSTER_JOIN;
    return (await import("./install.ts")).installService(flags, () => activate(installation));
  }
  const command = activate(installation);
  print(`The agent runs until you stop it. Start it again with: ${command} agent`);
  if (mayBeService) print("For a service that starts at boot, put sudo before an install line.");
  return (await import("./run.ts")).run(flags);
}
