// The shapes of names and text. They are apart from the schemas so that the dashboard and commands need no zod for them.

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

export const ID = /^\w{1,64}$/;
export const NOT_AN_ID = "must be an id: 1 to 64 letters, digits or underscores";

/** It becomes part of a variable's name, so it has one case and no dashes. */
export const ROLE_NAME = /^[a-z][a-z0-9_]{0,31}$/;
export const NOT_A_ROLE_NAME = "must be a lower-case letter, then up to 31 lower-case letters, digits or _";
