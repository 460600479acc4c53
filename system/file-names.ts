import { isUtf8 } from "node:buffer";
import { leadsOut } from "../schemas/patterns.ts";

/** Writes each match as in a URL: `%` and two hex digits for each byte. */
function percentEncode(text: string, characters: RegExp, encoding: BufferEncoding = "utf8"): string {
  return text.replace(characters, (match) =>
    Buffer.from(match, encoding).toString("hex").toUpperCase().replace(/../g, "%$&"),
  );
}

/** One part of a path, in a form that Windows and FAT disks can store. */
export function portableName(name: string): string {
  return percentEncode(name, /[<>:"\\|?*]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))./gi);
}

/** A file's name as a message can carry it. It changes only if it is no printable UTF-8, or reads as another folder. */
export function transferName(bytes: Buffer): string {
  const text = isUtf8(bytes) ? bytes.toString() : percentEncode(bytes.toString("latin1"), /[^ -~]/g, "latin1");
  const name = percentEncode(text, /[\p{Cc}\uFFFD]/gu);
  return leadsOut(`${name}/`) ? percentEncode(name, /[\\:.]/g) : name;
}
