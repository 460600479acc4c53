import type { VNode } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { Device } from "../../schemas/entities/fleet.ts";
import type { Reservation } from "../../schemas/entities/reservation.ts";
import type { ActionVariant } from "../../schemas/entities/signature.ts";
import type { Task } from "../../schemas/entities/task.ts";
import { messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { IDENTIFIER } from "../../schemas/patterns.ts";
import { DEFAULT_POOL, formatTerm, withinPool } from "../../schemas/selector.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { ownReservations } from "../data/reservations.ts";
import { hasRole, self } from "../data/session.ts";
import { Dialog, Field, FieldProblem, openDialog } from "../ui/dialog.tsx";
import { readSelector } from "../ui/filters.tsx";
import { formatNumber } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Prose } from "../ui/text.tsx";
import { controlName, InputFields } from "./input-fields.tsx";
import { parseLabels } from "./labels.ts";
import { TaskSubmitter } from "./submit-task.ts";
import { entriesOf, readEntries } from "./task-inputs.ts";

const SUGGESTIONS = 12;

type Target = { device_id: string } | { selector: string };

interface Props {
  device?: Pick<Device, "device_id" | "name"> | undefined;
  /** The task to fill the form in from. */
  earlier?: Task | undefined;
}

/** Says, before anything is submitted, whether a device could take the task. */
function Preview({
  action,
  target,
  allClear,
}: {
  action: string;
  target: Target;
  allClear: VNode | null;
}): VNode | null {
  const { value } = useLive(() => call("tasks/explain", { action, ...target }), JSON.stringify([action, target]));
  if (!value) return null;
  if (value.reason === "busy") return allClear;
  return (
    <p class="note warn" role="status">
      <Prose text={`It would wait. ${value.message}`} />
    </p>
  );
}

function AllClear({ variants, inside }: { variants: ActionVariant[]; inside: Reservation | undefined }): VNode {
  const checked = variants.every(({ signature }) => signature);
  const text = [
    inside
      ? `It runs inside your reservation of ${inside.device_name}.`
      : checked
        ? "A device can run this."
        : "A device has this action.",
    !checked && "Its host does not say what the action takes, and checks that when the task starts.",
    checked && variants.length > 1 && "The devices differ in what they take, so it goes to one that accepts this.",
  ];
  return (
    <p class={checked ? "note good" : "note quiet"} role="status">
      {text.filter(Boolean).join(" ")}
    </p>
  );
}

/** The pool that a selector means if it names none. A key that is confined to several has to name one. */
function defaultPool(): string | undefined {
  const [pool, ...others] = self.value?.pools ?? [DEFAULT_POOL];
  return others.length > 0 ? undefined : pool;
}

function wholeNumber(form: FormData, name: string, min: number, max: number): number {
  const text = String(form.get(name)).trim();
  if (/^-?\d+$/.test(text) && Number(text) >= min && Number(text) <= max) return Number(text);
  const range = Number.isFinite(min) && min >= 0 ? `from ${min} to` : "of at most";
  throw new FieldProblem(name, `The ${name} must be a whole number ${range} ${formatNumber(max)}.`);
}

async function offerOf(target: Target): Promise<{ actions: ActionVariant[]; held: Reservation | undefined }> {
  const [{ items }, own] = await Promise.all([call("tasks/actions", target), ownReservations(target)]);
  return { actions: items, held: own.find(({ state, device_id }) => state === "held" && device_id) };
}

function RunTask({ device, earlier }: Props): VNode {
  const [typedAction, setAction] = useState(earlier?.action ?? "");
  const [typed, setTyped] = useState(earlier?.selector ?? "");
  const [entries, setEntries] = useState(() => entriesOf(earlier));
  const [wantsInside, setWantsInside] = useState<boolean>();
  const [step, setStep] = useState<string>();
  const submitter = useMemo(() => new TaskSubmitter(earlier), []);
  const action = typedAction.trim();
  const pool = defaultPool();
  const selectorError = device ? undefined : readSelector(typed).error;
  const selector = pool === undefined || selectorError ? typed : withinPool(typed, pool);
  const target: Target = device ? { device_id: device.device_id } : { selector };
  const { value: { actions = [], held } = {}, error } = useLive(() => offerOf(target), selector);
  const variants = actions.filter((variant) => variant.action === action);
  const { params, files, faults } = readEntries(action, entries, variants);
  // With no other device to go to, the task would wait behind its own submitter.
  const onlyChoice = variants.reduce((sum, { devices }) => sum + devices, 0) <= 1;
  const inside = (wantsInside ?? onlyChoice) ? held : undefined;

  async function submit(form: FormData, closed: AbortSignal): Promise<void> {
    if (action === "reserve") throw new FieldProblem("action", "To reserve a device, use the Console on its page.");
    if (!IDENTIFIER.test(action))
      throw new FieldProblem("action", "Choose an action, or type its name: letters, digits and . _ : / -.");
    if (selectorError) throw new FieldProblem("selector", messageOf(selectorError));
    if (faults[0]) throw new FieldProblem(controlName(faults[0]), faults[0].message);
    const terms = {
      labels: parseLabels(form.get("labels")),
      priority: wholeNumber(form, "priority", Number.MIN_SAFE_INTEGER, self.value?.max_priority ?? 0),
      max_attempts: wholeNumber(form, "attempts", 1, limits.attempts),
      timeout_ms: earlier?.timeout_ms ?? undefined,
      lease_ms: earlier?.lease_ms,
    };
    // The page's last answer may be from before the reservation began or ended.
    const reservation = (device ? (await offerOf(target)).held : inside)?.task_id;
    await submitter
      .submit({ ...target, ...terms, action, params, files, reservation }, setStep, closed)
      .finally(() => setStep(undefined));
  }

  const earlierLabels = Object.entries(earlier?.labels ?? {}).map(([key, value]) =>
    value ? formatTerm(key, value) : `${key}=""`,
  );
  const allClear = faults.length === 0 && variants.length > 0 ? <AllClear variants={variants} inside={inside} /> : null;
  return (
    <Dialog
      title={device ? `Run a task on ${device.name}` : "Run a task"}
      submit={{ text: "Run", run: submit }}
      status={
        step ? (
          <p class="note busy">{step}</p>
        ) : (
          action && <Preview action={action} target={target} allClear={allClear} />
        )
      }
    >
      <Field label="Action">
        <input name="action" value={typedAction} onInput={(event) => setAction(event.currentTarget.value)} />
      </Field>
      {actions.length > 0 && (
        <div class="suggestions">
          {[...new Set(actions.map((variant) => variant.action))].slice(0, SUGGESTIONS).map((name) => (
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
          fault={typed && error && !selectorError ? messageOf(error) : undefined}
        >
          <input
            name="selector"
            class="mono"
            placeholder="board=esp32"
            value={typed}
            onInput={(event) => setTyped(event.currentTarget.value)}
          />
        </Field>
      )}
      {!device && held && (
        <label class="tick">
          <input type="checkbox" checked={inside !== undefined} onChange={() => setWantsInside(!inside)} />
          Run inside your reservation of {held.device_name}
        </label>
      )}
      {action && <InputFields variants={variants} entries={entries} faults={faults} onChange={setEntries} />}
      <details>
        <summary>Labels, priority and attempts</summary>
        <div class="field-row">
          <Field label="Labels">
            <input name="labels" class="mono" placeholder="branch=main" defaultValue={earlierLabels.join(", ")} />
          </Field>
          <Field label="Priority">
            <input name="priority" defaultValue={`${earlier?.priority ?? 0}`} />
          </Field>
          <Field label="Attempts">
            <input name="attempts" inputMode="numeric" defaultValue={`${earlier?.max_attempts ?? 1}`} />
          </Field>
        </div>
      </details>
    </Dialog>
  );
}

export function RunTaskButton({ primary, ...props }: Props & { primary?: boolean }): VNode | null {
  if (!hasRole("runner")) return null;
  return (
    <button type="button" class={primary ? "primary" : undefined} onClick={() => openDialog(<RunTask {...props} />)}>
      <Icon name="play" />
      {props.earlier ? "Run again" : "Run a task"}
    </button>
  );
}
