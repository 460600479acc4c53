/** Text from hosts and users stays text: control and direction characters are shown as escapes, never obeyed. */
export function inert(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, escapeCharacter);
}

function escapeCharacter(character: string): string {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

/** Like `inert`, for a message that has line breaks of its own. */
export function inertLines(text: string): string {
  return text.split("\n").map(inert).join("\n");
}

export function print(line = ""): void {
  process.stdout.write(`${line}\n`);
}

/** For remarks that a script reading standard output should not see. */
export function remark(line: string): void {
  process.stderr.write(`${inertLines(line)}\n`);
}

export function printJson(value: unknown): void {
  print(inertLines(JSON.stringify(value, null, 2)));
}
