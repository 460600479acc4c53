/** What is known of each part of a device. */
const factNames = [
  "tty",
  "tty_url",
  "serial",
  "serial_unpadded",
  "vendor",
  "product",
  "usb_port",
  "usb_path",
  "bus",
  "address",
  "hub",
  "hub_port",
] as const;

export const folderNames = ["out", "config_dir"];

/** `{name}` is filled in and `{{name}}` gives `{name}`. Any other brace, as in a shell's `${name}`, is left alone. */
const PLACEHOLDER = /(?<!\$)\{(?:(\{[A-Za-z][\w.-]*\})|([A-Za-z][\w.-]*))\}/g;
const FACT = new RegExp(`^([a-z][a-z0-9_.]*\\.)?(${factNames.join("|")})$`);

export function placeholdersIn(template: string): string[] {
  return [...template.matchAll(PLACEHOLDER)].flatMap(([, , name]) => name ?? []);
}

/** A value is put in as it is, and never read for placeholders of its own. */
export function fillIn(template: string, lookUp: (name: string) => string): string {
  return template.replace(PLACEHOLDER, (_, literal: string | undefined, name: string) => literal ?? lookUp(name));
}

export function isFact(name: string): boolean {
  return !/^(params|files|vars)\./.test(name) && FACT.test(name);
}

/** The name of the device's var that a placeholder stands for, if it does. */
export function varOf(placeholder: string): string | undefined {
  return /^vars\.([a-z][a-z0-9_]*)$/.exec(placeholder)?.[1];
}

export function isSerial(name: string): boolean {
  return isFact(name) && /serial(_unpadded)?$/.test(name);
}

/** How a parameter, file or part is spelt in an environment variable. */
export function variableSuffix(name: string): string {
  return name.toUpperCase().replace(/\W/g, "_");
}

/** What is wrong with the placeholders in a text. `inputs` are the `params.x` and `files.x` that it may name. */
export function errorInTemplate(template: string, inputs: string[]): string | undefined {
  const known = [...inputs, ...folderNames];
  const unknown = placeholdersIn(template).find((name) => !known.includes(name) && !isFact(name) && !varOf(name));
  if (unknown === undefined) return undefined;
  const names = [...known, ...factNames, "PART.tty", "vars.NAME"].join(", ");
  return `{${unknown}} is unknown (for the text itself, write {{${unknown}}}); expected one of ${names}`;
}
