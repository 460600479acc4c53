import { statSync } from "node:fs";
import { messageOf } from "../../schemas/errors.ts";

/** Differs when a file is written, replaced, removed or given other permissions. */
export function fileStamp(path: string | undefined): string {
  try {
    const file = path === undefined ? undefined : statSync(path, { throwIfNoEntry: false });
    return `${file?.ino}:${file?.size}:${file?.ctimeMs}`;
  } catch (error) {
    return messageOf(error);
  }
}
