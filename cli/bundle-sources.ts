// A file of the bundle mixes Muster's code with its libraries'. The build marks where each source file begins.
const MARK = "//! source: ";

/** For each line of a bundle's file, the source file that it came from. */
function sourcesOfLines(text: string): (string | undefined)[] {
  let source: string | undefined;
  return text.split("\n").map((line) => {
    if (line.startsWith(MARK)) source = line.slice(MARK.length);
    return source;
  });
}

/** Gives a function that adds the source file to a stack's frame. `textOf` knows only the bundle's files. */
export function sourceNamer(textOf: (name: string) => string | undefined): (frame: string) => string {
  const known = new Map<string, (string | undefined)[]>();
  return (frame) => {
    const [, name, line] = /[/\\]([\w-]+\.cjs):(\d+):\d+\)?$/.exec(frame) ?? [];
    const text = name && textOf(`./${name}`);
    if (!text) return frame;
    if (!known.has(name)) known.set(name, sourcesOfLines(text));
    const source = known.get(name)?.[Number(line) - 1];
    return source ? `${frame} in ${source}` : frame;
  };
}
