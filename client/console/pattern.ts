/** What is waited for in a port's output. */
export interface Pattern {
  /** Global, so that a search can begin at `lastIndex`. */
  regexp: RegExp;
  /** It names a control character that a terminal does not show, so it can only be meant for the raw output. */
  raw: boolean;
}

/** One character or escape of a regular expression. */
const ATOM = String.raw`\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|c[A-Za-z]|.)|.`;
const ATOMS = new RegExp(ATOM, "gs");
/** A class, or an atom. */
const TOKENS = new RegExp(String.raw`\[(?:\\.|[^\]\\])*\]|${ATOM}`, "gs");
const LETTER_CODES: Record<string, number> = { "\\0": 0, "\\t": 9, "\\n": 10, "\\v": 11, "\\f": 12, "\\r": 13 };
const [TAB, LF, CR, SPACE, DEL] = [9, 10, 13, 32, 127];

/** The character that an atom stands for, or NaN if it stands for something else. */
function codeOf(atom: string): number {
  if (/^\\[xu]./.test(atom)) return Number.parseInt(atom.slice(2), 16);
  if (/^\\c./.test(atom)) return atom.charCodeAt(2) % 32;
  return LETTER_CODES[atom] ?? (/^\\\w/.test(atom) ? Number.NaN : atom.charCodeAt(atom.length - 1));
}

function codesIn(token: string): number[] {
  return (token.match(ATOMS) ?? []).map(codeOf);
}

function namesInvisible(token: string): boolean {
  const invisible = (code: number): boolean => code === DEL || (code < SPACE && ![TAB, LF, CR].includes(code));
  return !token.startsWith("[^") && codesIn(token).some(invisible);
}

/** In a terminal's text every line ends with "\n", so `\r` and `\r\n` are made to stand for that. */
function forLineEnds(token: string, index: number, tokens: string[]): string {
  if (token.startsWith("[")) return token.replace(ATOMS, (atom) => (codeOf(atom) === CR ? `\\n${atom}` : atom));
  if (codeOf(token) !== CR) return token;
  let next = index + 1;
  while (/^[?*+)]$/.test(tokens[next] ?? "")) next++;
  const following = tokens[next] ?? "";
  return [CR, LF].includes(codeOf(following)) ? "(?:)" : "\\n";
}

/** A string is matched literally. */
export function patternOf(wanted: string | RegExp): Pattern {
  const { source, flags } = typeof wanted === "string" ? new RegExp(wanted.replace(/[^\w\s]/g, "\\$&")) : wanted;
  const tokens: string[] = source.match(TOKENS) ?? [];
  const raw = tokens.some(namesInvisible);
  const adapted = raw ? source : tokens.map(forLineEnds).join("");
  return { regexp: new RegExp(adapted, `${flags.replace(/[gy]/g, "")}g`), raw };
}

/** A regular expression given as text, in which `^` and `$` match at each line. A bad one throws SyntaxError. */
export function linePattern(source: string): RegExp {
  return new RegExp(source, "m");
}
