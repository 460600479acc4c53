import type { VNode } from "preact";
import type { ActionVariant, ParamSpec } from "../../schemas/entities/signature.ts";
import { expectedOf, isRequired } from "../../schemas/inputs.ts";
import { formatBytes } from "../../schemas/text.ts";
import { Field } from "../ui/dialog.tsx";
import { capitalize } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { type Entry, type FormInputs, isDeclared, type Kind, mergedSignature, newEntry } from "./task-inputs.ts";

/** The name of the control that a fault belongs to. */
export function controlName({ kind, name, entry }: { kind: Kind; name: string; entry?: Entry | undefined }): string {
  return `${kind} ${entry?.source === "row" ? entry.id : name}`;
}

interface ControlProps {
  entry: Entry;
  label: string;
  invalid: boolean;
  change(fields: Partial<Entry>): void;
}

function ParamControl({ entry, label, invalid, change, spec }: ControlProps & { spec?: ParamSpec | undefined }): VNode {
  const { text = "" } = entry;
  const shared = { name: controlName({ ...entry, entry }), "aria-label": label, "aria-invalid": invalid, value: text };
  const onInput = ({ currentTarget }: { currentTarget: { value: string } }): void =>
    change({ text: currentTarget.value, value: undefined });
  const choices = spec?.type === "flag" ? ["true", "false"] : spec?.choices;
  if (!spec || !choices)
    return <input {...shared} class="mono" placeholder={`${spec?.default ?? ""}`} onInput={onInput} />;
  const unset = spec.default === undefined ? (spec.optional ? "None" : "Choose one") : `The default: ${spec.default}`;
  return (
    <select {...shared} onChange={onInput}>
      {[...new Set(["", ...choices, text])].map((choice) => (
        <option key={choice} value={choice}>
          {choice || unset}
        </option>
      ))}
    </select>
  );
}

function FileControl({ entry, label, invalid, change }: ControlProps): VNode {
  const { file, name } = entry;
  const field = controlName({ ...entry, entry });
  if (!file) {
    return (
      <input
        type="file"
        name={field}
        aria-label={label}
        aria-invalid={invalid}
        onChange={({ currentTarget }) => change({ file: currentTarget.files?.[0] })}
      />
    );
  }
  const filename = file instanceof File ? file.name : (file.filename ?? name);
  return (
    <span class="chosen-file">
      <bdi>{filename}</bdi>
      <small>{formatBytes(file.size)}</small>
      <button
        type="button"
        class="link"
        name={field}
        aria-label={`Change ${filename}`}
        onClick={(event) => {
          // The label around it would pass the click on to the field that takes its place.
          event.preventDefault();
          change({ file: undefined });
        }}
      >
        Change
      </button>
    </span>
  );
}

function hintOf(spec: ParamSpec): string | undefined {
  if (spec.choices || spec.type === "flag") return undefined;
  const text = spec.pattern ? `text that matches ${spec.pattern}` : spec.word ? "one word" : "one line of text";
  const command = "a program and its arguments, with quotes as in a shell";
  const what = spec.type === "text" ? text : spec.type === "command" ? command : expectedOf(spec);
  return `${isRequired(spec) ? "" : "Optional. "}${capitalize(what)}.`;
}

interface Props {
  variants: ActionVariant[];
  entries: Entry[];
  faults: FormInputs["faults"];
  onChange(update: (entries: Entry[]) => Entry[]): void;
}

/** A field for each parameter and file that the action declares, and named rows where it may take others. */
export function InputFields({ variants, entries, faults, onChange }: Props): VNode {
  const signature = mergedSignature(variants);
  const unpublished = variants.length === 0 || variants.some(({ signature }) => !signature);
  const faultOf = ({ id }: Entry): string | undefined => faults.find(({ entry }) => entry?.id === id)?.message;

  function control(entry: Entry, label: string, spec?: ParamSpec): VNode {
    const props = {
      entry,
      label,
      invalid: faultOf(entry) !== undefined,
      change: (fields: Partial<Entry>) => save(entry, fields),
    };
    return entry.kind === "file" ? <FileControl {...props} /> : <ParamControl {...props} spec={spec} />;
  }

  function save(entry: Entry, fields: Partial<Entry>): void {
    onChange((all) =>
      all.some(({ id }) => id === entry.id)
        ? all.map((each) => (each.id === entry.id ? { ...each, ...fields } : each))
        : [...all, { ...entry, ...fields }],
    );
  }

  function field(kind: Kind, name: string, hint: string | undefined, spec?: ParamSpec): VNode {
    const entry =
      entries.find((each) => each.kind === kind && each.name === name && isDeclared(each, signature)) ??
      newEntry({ kind, name, source: "field" });
    return (
      <Field key={`${kind} ${name}`} label={name} hint={hint} fault={faultOf(entry)}>
        {control(entry, name, spec)}
      </Field>
    );
  }

  function rows(kind: Kind, extensible: boolean): VNode | null {
    const shown = entries.filter(
      (each) => each.kind === kind && each.source !== "field" && !isDeclared(each, signature),
    );
    if (!extensible && shown.length === 0) return null;
    return (
      <div class="pairs">
        {shown.map((entry) => (
          <div key={entry.id}>
            <input
              aria-label={`${capitalize(kind)} name`}
              class="mono"
              placeholder={`${kind} name`}
              value={entry.name}
              onInput={({ currentTarget }) => save(entry, { name: currentTarget.value.trim(), source: "row" })}
            />
            {control(entry, kind === "file" ? "File to send" : "Parameter value")}
            <button
              type="button"
              class="plain"
              aria-label={`Remove the ${kind} ${entry.name}`.trim()}
              onClick={() => onChange((all) => all.filter(({ id }) => id !== entry.id))}
            >
              <Icon name="close" />
            </button>
            {entry.name && (entry.text || entry.file) && <small class="fault">{faultOf(entry)}</small>}
          </div>
        ))}
        {extensible && (
          <button type="button" class="link" onClick={() => save(newEntry({ kind, name: "", source: "row" }), {})}>
            Add a {kind}
          </button>
        )}
      </div>
    );
  }

  return (
    <>
      {Object.entries(signature.params).map(([name, spec]) => field("parameter", name, hintOf(spec), spec))}
      {rows("parameter", unpublished)}
      {Object.entries(signature.files).map(([name, { optional }]) =>
        field("file", name, optional ? "Optional." : undefined),
      )}
      {rows("file", unpublished || signature.any_files)}
    </>
  );
}
