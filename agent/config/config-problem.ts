import { Problem } from "../../schemas/errors.ts";

/**
 * An error in a config. The message can quote the file, which may hold passwords, so it stays on this machine.
 * `summary` goes to the server, where any viewer reads it: it has fixed words and line numbers, and nothing else.
 */
export class ConfigProblem extends Problem {
  readonly summary: string;

  constructor(message: string, summary: string, options?: ErrorOptions) {
    super(message, options);
    this.summary = summary;
  }
}

export function summaryOf(error: unknown): string {
  return error instanceof ConfigProblem ? error.summary : "The file is missing, unreadable or too large.";
}
