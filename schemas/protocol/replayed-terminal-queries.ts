const ESC = "\x1b";
const ENQ = "\x05";
const BEL = "\x07";
const STRING_BODY = `[^${BEL}${ESC}]*`;

/** What makes a terminal send something. All but ENQ follow an ESC. */
const QUERY = new RegExp(
  `${ENQ}|${ESC}(?:${[
    "Z",
    // Attributes, status and cursor, window, parameters.
    "\\[[0-?]*[cntx]",
    // Version, keyboard and graphics.
    "\\[[>?][0-;]*q|\\[\\?[0-;]*[gmuS]",
    // Modes, checksums and DEC's other reports.
    `\\[[0-?]*(?:\\$[puw]|\\*y|"v|&u|['#][|R])`,
    // Reports of focus and of size, the first of which comes as they are turned on.
    "\\[\\?(?:\\d*;){0,16}(?:1004|2048)(?:;\\d*){0,16}h",
    // Settings, capabilities, images, colours and the clipboard.
    `(?:P[$+]|_G|\\](?=${STRING_BODY}[;=]\\?|1337;Re))${STRING_BODY}(?:${BEL}|${ESC}\\\\|(?=${ESC}))`,
  ].join("|")})`,
  "g",
);
const UNFINISHED = new RegExp(`${ESC}(?:\\[[ -?]*|[P_\\]]${STRING_BODY}${ESC}?)?$`);
const LONGEST_QUERY = 4096;
/** One character for each byte, so a place in the text is a place in the bytes. */
const decoder = new TextDecoder("latin1");

/**
 * Makes a filter for output on its way to a terminal. The answer to a replayed query would reach the board as typing,
 * so such a query is overwritten with NULs, which terminals ignore. A query that ends in live output is live.
 */
export function withoutStaleQueries(): (data: Uint8Array, replayed: boolean) => Uint8Array {
  let held = new Uint8Array();
  return (data, replayed) => {
    if (!replayed && held.length === 0) return data;
    const bytes = new Uint8Array(held.length + data.length);
    bytes.set(held);
    bytes.set(data, held.length);
    const text = replayed ? decoder.decode(bytes) : "";
    const end = bytes.length - (UNFINISHED.exec(text.slice(-LONGEST_QUERY))?.[0].length ?? 0);
    held = bytes.slice(end);
    for (const { index, 0: query } of text.matchAll(QUERY)) bytes.fill(0, index, index + query.length);
    return bytes.subarray(0, end);
  };
}
