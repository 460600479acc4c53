import { accessSync, constants, readFileSync, statSync } from "node:fs";
import { messageOf } from "../../schemas/errors.ts";
import { isSystemError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";

const GROUP_READ_WRITE = 0o060;
/** How every other group looks from inside the service's user namespace. */
const UNMAPPED_GROUP = 65_534;

/** The name of an id in /etc/passwd or /etc/group, or else the id, which usermod takes too. */
function nameIn(file: string, id: number): string {
  const lines = tryIgnoring(isSystemError, () => readFileSync(file, "utf8").split("\n")) ?? [];
  return lines.map((line) => line.split(":")).find((fields) => fields[2] === String(id))?.[0] ?? String(id);
}

function adviceFor(path: string): string {
  const file = statSync(path, { throwIfNoEntry: false });
  if (!file || file.gid === 0 || (file.mode & GROUP_READ_WRITE) !== GROUP_READ_WRITE) {
    return 'No ordinary group may use it. Give it one with a udev rule (GROUP="dialout", MODE="0660"), and join that group.';
  }
  const user = nameIn("/etc/passwd", process.getuid?.() ?? -1);
  if (file.gid === UNMAPPED_GROUP)
    return `Join the group that \`ls -lL\` shows for it (sudo usermod -aG GROUP ${user}), and restart the agent.`;
  const group = nameIn("/etc/group", file.gid);
  return `Join the group ${group} (sudo usermod -aG ${group} ${user}), then log in again and restart the agent.`;
}

/** Why this process could not open a device file. It does not try, since opening a port resets many boards. */
export function accessFault(path: string): string | undefined {
  // `access` does not work on a COM port.
  if (process.platform === "win32") return undefined;
  try {
    accessSync(path, constants.R_OK | constants.W_OK);
    return undefined;
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    if (code === "ENOENT") return `${path} is missing, though the device is attached. In a container, pass it in.`;
    if (code === "EACCES") return `The agent may not open ${path}. ${adviceFor(path)}`;
    return `The agent cannot use ${path} (${messageOf(error)}).`;
  }
}
