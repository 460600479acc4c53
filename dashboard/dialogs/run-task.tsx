import type { ComponentChildren, VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Device } from "../../schemas/entities/fleet.ts";
import type { InputFile } from "../../schemas/entities/task.ts";
import { Problem } from "../../schemas/errors.ts";
import { DEFAULT_POOL, withinPool } from "../../schemas/selector.ts";
import { call } from "../data/api.ts";
import { upload } from "../data/files.ts";
import { useLive } from "../data/live.ts";
import { pageOf } from "../data/router.ts";
import { hasRole, self } from "../data/session.ts";
import { Dialog, Field, openDialog } from "../ui/dialog.tsx";
import { readSelector } from "../ui/filters.tsx";
import { Icon } from "../ui/icons.tsx";
import { Prose } from "../ui/text.tsx";
import { parseLabels, uniquelyNamed } from "./labels.ts";

const SUGGESTIONS = 12;

type Target = { device_id: string } | { selector: string };

/** Rows of a name and a value, as many as are asked for. */
function Pairs({ noun, example, children }: { noun: string; example: string; children: ComponentChildren }): VNode {
  const [count, setCount] = useState(1);
  return (
    <fieldset class="pairs">
      <legend>{noun}s</legend>
      {Array.from({ length: count }, (_, index) => (
        <div key={index}>
          <input name={`${noun} name`} aria-label={`${noun} name`} class="mono" placeholder={example} />
          {children}
        </div>
      ))}
      <button type="button" class="link" onClick={() => setCount(count + 1)}>
        Add a {noun.toLowerCase()}
      </button>
    </fieldset>
  );
}

function readPairs<Value extends string | File>(form: FormData, noun: string): Record<string, Value> {
  const values = form.getAll(noun) as Value[];
  const pairs = form.getAll(`${noun} name`).flatMap((entry, index) => {
    const [name, value] = [String(entry).trim(), values[index] as Value];
    const given = typeof value === "string" ? value : value.name;
    if (!name && given) throw new Problem(`Give "${given}" the name that the action knows it by.`);
    if (name && !given) throw new Problem(`The ${noun.toLowerCase()} ${name} is empty. Fill it in, or clear its name.`);
    return name ? [[name, value] as const] : [];
  });
  return uniquelyNamed(pairs, noun.toLowerCase());
}

/** Says, before anything is submitted, whether a device could take the task. */
function Preview({ action, target }: { action: string; target: Target }): VNode | null {
  const { value } = useLive(() => call("tasks/explain", { action, ...target }), JSON.stringify([action, target]));
  if (!value) return null;
  return (
    <p class={value.reason === "busy" ? "note good" : "note warn"} role="status">
      {value.reason === "busy" ? "A device can run this." : <Prose text={`It would wait. ${value.message}`} />}
    </p>
  );
}

/** The pool that a selector means if it names none. A key that is confined to several has to name one. */
function defaultPool(): string | undefined {
  const [pool, ...others] = self.value?.pools ?? [DEFAULT_POOL];
  return others.length > 0 ? undefined : pool;
}

function RunTask({ device }: { device?: Device }): VNode {
  const [action, setAction] = useState("");
  const [typed, setTyped] = useState("");
  const [step, setStep] = useState<string>();
  const closed = useMemo(() => new AbortController(), []);
  useEffect(() => () => closed.abort(), []);
  const last = useRef({ request: "", key: "" });
  const pool = defaultPool();
  const selector = pool === undefined || readSelector(typed).error ? typed : withinPool(typed, pool);
  const target: Target = device ? { device_id: device.device_id } : { selector };
  const { value: actions = [] } = useLive(async () => {
    const devices = device ? [device] : (await call("devices/list", { selector, limit: 200 })).items;
    return [...new Set(devices.flatMap(({ actions }) => actions))].filter((name) => name !== "reserve").sort();
  }, selector);

  async function submit(form: FormData): Promise<void> {
    const files: Record<string, InputFile> = {};
    const request = {
      ...target,
      action: action.trim(),
      params: readPairs<string>(form, "Parameter"),
      labels: parseLabels(form.get("labels")),
      priority: Number(form.get("priority")),
      max_attempts: Number(form.get("attempts")),
      files,
    };
    for (const [name, file] of Object.entries(readPairs<File>(form, "File"))) {
      files[name] = await upload(file, setStep, closed.signal).finally(() => setStep(undefined));
    }
    // The same request keeps its key, so pressing again after a lost answer cannot run the task twice.
    const text = JSON.stringify(request);
    if (last.current.request !== text) last.current = { request: text, key: crypto.randomUUID() };
    const { task_id } = await call("tasks/submit", { ...request, idempotency_key: last.current.key }, closed.signal);
    location.hash = pageOf(task_id) as string;
  }

  return (
    <Dialog title={device ? `Run a task on ${device.name}` : "Run a task"} submit={{ text: "Run", run: submit }}>
      <Field label="Action">
        <input required value={action} onInput={(event) => setAction(event.currentTarget.value)} />
      </Field>
      {actions.length > 0 && (
        <div class="suggestions">
          {actions.slice(0, SUGGESTIONS).map((name) => (
            <button
              key={name}
              type="button"
              class="small"
              aria-pressed={name === action}
              onClick={() => setAction(name)}
            >
              {name}
            </button>
          ))}
        </div>
      )}
      {!device && (
        <Field
          label="On a device that matches"
          hint={
            pool === undefined ? "Name one of your key's pools." : `Leave it empty for any device in the pool ${pool}.`
          }
        >
          <input
            class="mono"
            placeholder="board=esp32"
            value={typed}
            onInput={(event) => setTyped(event.currentTarget.value)}
          />
        </Field>
      )}
      <Pairs noun="Parameter" example="name">
        <input name="Parameter" aria-label="Parameter value" class="mono" placeholder="value" />
      </Pairs>
      <Pairs noun="File" example="name">
        <input name="File" aria-label="File to send" type="file" />
      </Pairs>
      <details>
        <summary>Labels, priority and attempts</summary>
        <div class="field-row">
          <Field label="Labels">
            <input name="labels" class="mono" placeholder="branch=main" />
          </Field>
          <Field label="Priority">
            <input name="priority" type="number" defaultValue="0" />
          </Field>
          <Field label="Attempts">
            <input name="attempts" type="number" defaultValue="1" />
          </Field>
        </div>
      </details>
      {step ? <p class="note busy">{step}</p> : action.trim() && <Preview action={action.trim()} target={target} />}
    </Dialog>
  );
}

export function RunTaskButton({ device, primary }: { device?: Device; primary?: boolean }): VNode | null {
  if (!hasRole("runner")) return null;
  return (
    <button
      type="button"
      class={primary ? "primary" : undefined}
      onClick={() => openDialog(<RunTask device={device} />)}
    >
      <Icon name="play" />
      Run a task
    </button>
  );
}
