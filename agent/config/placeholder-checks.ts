// Checks each placeholder of a command, so that neither a task nor a device's own strings choose the code that runs.

import { isShellScript, whyCode, whyCodeInVariable, whyCommand } from "./code-detection.ts";
import { isFreeText, type Param } from "./params.ts";
import { errorInTemplate, folderNames, isSerial, placeholdersIn, variableSuffix } from "./placeholders.ts";

/** What a command's placeholders may name, besides the device's facts and the folders. */
export interface Inputs {
  /** Each `params.x`, `files.x` and `forward`. */
  names: string[];
  /** Those that a task may leave out, and with them their arguments. */
  omissible: string[];
  params: Record<string, Param>;
}

export const NO_INPUTS: Inputs = { names: [], omissible: [], params: {} };

function freeTextIn(template: string, { params }: Inputs): string[] {
  return placeholdersIn(template).filter((name) => name.startsWith("params.") && isFreeText(params[paramOf(name)]));
}

function paramOf(placeholder: string): string {
  return placeholder.slice("params.".length);
}

function textAsCode(name: string, why: string): string {
  return (
    `{${name}} could run as code, since ${why}; expected the program to read the variable ` +
    `MUSTER_PARAM_${variableSuffix(paramOf(name))}, or the parameter to be a choice, or to have a pattern that lists ` +
    "its characters, such as [a-z0-9_]+"
  );
}

export function errorInArgument(command: string[], index: number, inputs: Inputs): string | undefined {
  const template = command[index] as string;
  const earlier = command.slice(0, index);
  const foreign = placeholdersIn(template).find((name) => !folderNames.includes(name));
  if (index === 0 && (foreign || template === "")) return "expected the name or path of a program";
  if (foreign && isShellScript(earlier)) {
    return `a shell would run {${foreign}} as code; expected a MUSTER_ variable in double quotes`;
  }
  // An argument that is left out moves this one into its place.
  const certain = earlier.filter((word) => !placeholdersIn(word).some((name) => inputs.omissible.includes(name)));
  for (const words of [earlier, certain]) {
    for (const name of freeTextIn(template, inputs)) {
      const why = whyCode(words, template, name);
      if (why) return textAsCode(name, why);
    }
    for (const name of placeholdersIn(template).filter(isSerial)) {
      const why = whyCommand(words, template, name);
      if (why) return `{${name}}, which firmware chooses, could run as code, since ${why}; expected it in \`env\``;
    }
  }
  return errorInTemplate(template, inputs.names);
}

export function errorInVariable(variable: string, template: string, inputs: Inputs): string | undefined {
  const [name] = freeTextIn(template, inputs);
  const why = name && whyCodeInVariable(variable, template);
  return name && why ? textAsCode(name, why) : errorInTemplate(template, inputs.names);
}

/** The parameters with their final checks: free text that a template uses is limited to one word. */
export function narrowedFor(templates: string[], inputs: Inputs): Record<string, Param> {
  const placed = templates.flatMap((template) => freeTextIn(template, inputs)).map(paramOf);
  return Object.fromEntries(
    Object.entries(inputs.params).map(([name, param]) => [
      name,
      placed.includes(name) ? { ...param, word: true } : param,
    ]),
  );
}
