// The shapes of names and text. They are apart from the schemas so that the dashboard can check a form without zod.

/** No control characters, no half of a surrogate pair, and no trace of a failed decoding. */
export const PRINTABLE = /^[^\p{Cc}\p{Cs}\uFFFD]*$/u;
export const IDENTIFIER = /^[A-Za-z0-9][\w.:/-]{0,63}$/;
export const LABEL_KEY = /^[A-Za-z0-9][\w./-]*$/;
export const INPUT_NAME = /^[A-Za-z][\w-]{0,63}$/;

/** The longest value of a text parameter. */
export const TEXT_LENGTH = 1024;

/** Whether a path has a root, a drive or a `..` part, as Linux or Windows would read it. */
export function leadsOut(path: string): boolean {
  return /^([A-Za-z]:)?[\\/]|(^|[\\/])\.\. *([\\/]|$)/.test(path);
}
