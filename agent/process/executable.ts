import { accessSync, closeSync, constants, existsSync, openSync, readSync, statSync } from "node:fs";
import { resolve } from "node:path";
import { Problem } from "../../schemas/errors.ts";
import { ifReachable } from "./try-read.ts";

/** The host cannot run a program, which is no fault of a board. */
export class CannotStart extends Problem {
  override name = "CannotStart";
}

/** The program itself is missing or cannot be executed. */
export class MissingProgram extends CannotStart {}

function isExecutable(path: string): boolean {
  // Most folders on PATH lack it, and an error costs many times a system call.
  if (!existsSync(path)) return false;
  return ifReachable(() => accessSync(path, constants.X_OK) ?? statSync(path).isFile()) ?? false;
}

function candidatesFor(name: string, searchPath = "/usr/bin:/bin", cwd = "/"): string[] {
  return name.includes("/") ? [resolve(cwd, name)] : searchPath.split(":").map((folder) => resolve(cwd, folder, name));
}

/** The file that a shell would run for this name. */
export function findExecutable(name: string, searchPath: string | undefined, cwd?: string): string | undefined {
  return candidatesFor(name, searchPath, cwd).find(isExecutable);
}

/** The program in a script's `#!` line. */
export function interpreterOf(file: string): string | undefined {
  return ifReachable(() => {
    const start = Buffer.alloc(256);
    const descriptor = openSync(file, constants.O_RDONLY | constants.O_NONBLOCK);
    try {
      return /^#![ \t]*(\/[^ \t\n\0]+)/.exec(start.toString("utf8", 0, readSync(descriptor, start)))?.[1];
    } finally {
      closeSync(descriptor);
    }
  });
}

/** Throws unless the program can start. Afterwards, a failure to start would look like the program's own exit code. */
export function requireExecutable(name: string, searchPath: string | undefined, cwd: string): void {
  const file = findExecutable(name, searchPath, cwd);
  if (!file) {
    throw new MissingProgram(
      candidatesFor(name, searchPath, cwd).some(existsSync)
        ? `The host cannot start ${name}, which is not executable. Check that it is a program that the agent may run.`
        : `The host cannot find the program ${name}. Install it on the agent's PATH, or give its full path.`,
    );
  }
  const interpreter = interpreterOf(file);
  if (interpreter && !isExecutable(interpreter)) {
    const named = JSON.stringify(interpreter);
    throw new MissingProgram(
      `The host cannot start ${name}, whose first line names ${named}. Install that, or fix the line.`,
    );
  }
}
