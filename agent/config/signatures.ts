import { powerCommands } from "../../schemas/entities/power.ts";
import { type ParamSpec, type Signature, type Signatures, signaturesFit } from "../../schemas/entities/signature.ts";
import { WORD } from "../../schemas/inputs.ts";
import type { Action, Builtin } from "./device-actions.ts";
import type { Param } from "./params.ts";

export const NEWLINES: Record<string, string> = { crlf: "\r\n", lf: "\n", cr: "\r", none: "" };

export const builtinSignatures = {
  reserve: {},
  exec: { params: { argv: { type: "command" } }, any_files: true },
  serial: {
    params: {
      send: { type: "string", optional: true },
      expect: { type: "regex", optional: true },
      timeout_ms: { type: "integer", min: 1, max: 86_400_000, default: 10_000 },
      newline: { type: "choice", choices: Object.keys(NEWLINES), default: "crlf" },
      port: { type: "string", optional: true },
    },
    needs_any_of: ["send", "expect"],
  },
  power: { params: { do: { type: "choice", choices: [...powerCommands] } } },
  "simulated-flash": { files: { firmware: {} } },
  "simulated-flash-and-test": {
    params: { suite: { type: "choice", choices: ["smoke", "full", "failing"], default: "smoke" } },
    files: { firmware: {} },
  },
  "simulated-power-cycle": {},
} satisfies Record<Builtin, Signature>;

export function signatureOf({ builtin, params, files }: Action): Signature {
  return builtin ? builtinSignatures[builtin] : { params: params ?? {}, files: mapValues(files, (file) => file ?? {}) };
}

function mapValues<From, To>(
  map: Record<string, From> | null | undefined,
  to: (value: From) => To,
): Record<string, To> {
  return Object.fromEntries(Object.entries(map ?? {}).map(([name, value]) => [name, to(value)]));
}

/** The default of a text or an integer may be a password or a PIN, so it stays on the host, as a flag's argument does. */
function withoutSecrets({ type, optional, default: fallback, choices, min, max, pattern, word }: Param): ParamSpec {
  if (fallback === undefined || type === "choice" || type === "flag")
    return { type, optional, default: fallback, choices, min, max, pattern, word };
  // A task may repeat a default that is no plain word, and only the host can tell that it does.
  return { type, optional: true, min, max, pattern, word: word && WORD.test(`${fallback}`) };
}

/** What the server is told. If they do not all fit, the largest are left out, and so checked only here. */
export function publishedSignatures(actions: Action[]): Signatures {
  const entries = actions.map((action) => {
    const whole = signatureOf(action);
    const signature = action.builtin ? whole : { ...whole, params: mapValues(action.params, withoutSecrets) };
    return { name: action.name, signature, size: JSON.stringify(signature).length };
  });
  const published = Object.fromEntries(entries.map(({ name, signature }) => [name, signature]));
  for (const { name } of entries.sort((one, other) => other.size - one.size)) {
    if (signaturesFit(published)) break;
    delete published[name];
  }
  return published;
}
