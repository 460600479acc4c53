// Finds where in a command a tool could run a value as code. The characters that a value may hold are in params.ts.
import { basename } from "node:path";
import { fillIn } from "./placeholders.ts";

/** The characters of an ordinary option or path. A space, quote, bracket or operator suggests a script. */
const PLAIN = /^[\p{L}\p{N}_.,:/=+@%-]*$/u;
/** The conventional names of options and variables that hold code, or say where to load it from. */
const CODE_OPTION = /^(-[a-z]?[ceE]|--?(i?ex|eval|exec|execute|command|cmd|script|[\w-]+-(command|cmd)))=?$/;
const CODE_VARIABLE =
  /(command|cmd|(^|_)(exec|eval|shell|editor|pager|cc|cxx)|preload|^(path|(bash_)?env)|(library_|python|node_|class)path|^(node|java_tool)_options|^(perl5|ruby)(opt|lib))$/i;

const SHELL = /^(ba|da|a|z|k)?sh$/;
/** These take their first operand as code, or as the file of it. */
const INTERPRETER =
  /^((ba|da|a|z|k|c|tc|fi)?sh|python|pypy|node|nodejs|deno|bun|perl|ruby|php|lua|tclsh|expect|[gmn]?awk|sed|pwsh)[\d.]*$/;
/** These run their operands as a command. `shell` and `exec` are subcommands, as of adb. */
const WRAPPER =
  /^(env|sudo|doas|timeout|nice|ionice|nohup|setsid|stdbuf|time|xargs|watch|busybox|strace|npx|shell|exec|exec-out)$/;
/** The same, after one operand that names a host, user or the like. */
const REMOTE_WRAPPER = /^(ssh|dbclient|su|runuser|chroot|flock|taskset|run-as)$/;
const OPTION_WITHOUT_VALUE = /^-([nqHT]|t+|-|-non-interactive)$/;
const SETTING = /^[A-Za-z_]\w*=/;
const DURATION = /^[\d.]+[smhd]?$/;

function textBefore(template: string, name: string): string {
  return fillIn(template, (each) => (each === name ? "\0" : "x")).split("\0")[0] as string;
}

/** Whether these arguments already determine what the program runs. An unknown option is assumed to take a value. */
function fixWhatRuns(program: string, args: string[]): boolean {
  const interprets = INTERPRETER.test(program);
  const operands = args.filter((arg, index) => {
    const option = /^-[^=]*$/.exec(args[index - 1] ?? "")?.[0];
    if (arg.startsWith("-") || SETTING.test(arg) || DURATION.test(arg)) return false;
    return (
      !option ||
      OPTION_WITHOUT_VALUE.test(option) ||
      (interprets && (/^-[a-z]*[cemf]$/.test(option) || /[./\s]/.test(arg)))
    );
  });
  return (
    operands.length >= (REMOTE_WRAPPER.test(program) ? 2 : 1) || args.some((arg) => interprets && /[\s(]/.test(arg))
  );
}

/** Why the value `name` would be the command itself, in an argument that follows `earlier`, if it would. */
export function whyCommand(earlier: string[], template: string, name: string): string | undefined {
  const prefix = textBefore(template, name);
  const option = prefix || (earlier.at(-1) ?? "");
  if (CODE_OPTION.test(option)) return `it follows ${option}`;
  const variable = /([\w-]+)=$/.exec(prefix)?.[1];
  if (variable) return CODE_VARIABLE.test(variable) ? `it sets ${variable}` : undefined;
  // In a script, what comes before the value is the command.
  if (!PLAIN.test(prefix)) return undefined;
  const runner = earlier
    // The word after a shell's script is only its $0.
    .map((word, index) => (index > 0 && isShellScript(earlier.slice(0, index - 1)) ? "" : basename(word)))
    .find(
      (program, index) =>
        [INTERPRETER, WRAPPER, REMOTE_WRAPPER].some((kind) => kind.test(program)) &&
        !fixWhatRuns(program, earlier.slice(index + 1)),
    );
  return runner && `${runner} runs it`;
}

/** Why even one word would be code in this argument, if it would. */
export function whyCode(earlier: string[], template: string, name: string): string | undefined {
  if (!PLAIN.test(fillIn(template, () => ""))) return "it shares an argument with spaces or a script's punctuation";
  return CODE_OPTION.test(earlier.at(-1) ?? "") ? `it follows ${earlier.at(-1)}` : whyCommand(earlier, template, name);
}

/** The same for a variable, whose value may well be a list of words. */
export function whyCodeInVariable(variable: string, template: string): string | undefined {
  if (CODE_VARIABLE.test(variable)) return `it sets ${variable}`;
  return PLAIN.test(fillIn(template, () => "").replaceAll(" ", "")) ? undefined : "it is among a script's punctuation";
}

export function isShellScript(earlier: string[]): boolean {
  return earlier.some((word) => SHELL.test(basename(word))) && /^-[a-z]*c[a-z]*$/.test(earlier.at(-1) ?? "");
}
