import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Device } from "../../schemas/entities/fleet.ts";
import type { Reservation } from "../../schemas/entities/reservation.ts";
import { Problem } from "../../schemas/errors.ts";
import { call } from "../data/api.ts";
import { serverNow } from "../data/clock.ts";
import { useLive } from "../data/live.ts";
import { ownReservationOf, reserve } from "../data/reservations.ts";
import { hasRole, self } from "../data/session.ts";
import { notifyFailure } from "../data/toasts.ts";
import { Action, ConfirmedAction } from "../ui/action.tsx";
import { formatDuration, plural } from "../ui/format.ts";
import { Panel } from "../ui/layout.tsx";
import { now, Prose } from "../ui/text.tsx";
import type { TerminalProps } from "./terminal.tsx";

const HOLD_MS = 30 * 60_000;
/** An extension up to the host's limit leaves this much for the request to arrive. */
const MARGIN_MS = 2000;

type Terminal = typeof import("./terminal.tsx").ConsoleTerminal;

/** xterm.js is fetched only by those who open a console. */
function LazyTerminal(props: TerminalProps): VNode | null {
  const [loaded, setLoaded] = useState<{ ConsoleTerminal: Terminal } | undefined>(undefined);
  useEffect(() => void import("./terminal.tsx").then(setLoaded, notifyFailure), []);
  return loaded ? <loaded.ConsoleTerminal key={props.taskId} {...props} /> : null;
}

function inWords(ms: number, adjective = ""): string {
  const inMinutes = ms >= 120_000 || ms % 60_000 === 0;
  return plural(Math.floor(ms / (inMinutes ? 60_000 : 1000)), `${adjective}${inMinutes ? "minute" : "second"}`);
}

/** The time that is left by the server's clock, and as much more as the host allows. */
function Extend({ reservation: { task_id, ends_at, latest_end } }: { reservation: Reservation }): VNode | null {
  if (!ends_at) return null;
  const end = Date.parse(ends_at);
  const more = Math.min(HOLD_MS, latest_end ? Date.parse(latest_end) - end - MARGIN_MS : Infinity);
  const extend = (): Promise<unknown> =>
    call("reservations/extend", { task_id, for_ms: Math.round(Math.max(0, end - serverNow()) + more) });
  return (
    <>
      <span class="faint" role="timer">
        {formatDuration(Math.floor((end - now.value) / 1000) * 1000)} left
        {more < MARGIN_MS && ". Its host allows no more."}
      </span>
      {more >= MARGIN_MS && <Action run={extend}>{inWords(more, "more ")}</Action>}
    </>
  );
}

/** The server lets a key repeat its own request, so it would not say that another tab had got there first. */
async function takeBack(task_id: string): Promise<void> {
  const { state, summary } = await call("reservations/get", { task_id });
  if (state !== "held") throw new Problem(`Nothing was taken back. ${summary}`);
  await call("reservations/release", { task_id, take_back: true });
}

function Buttons({ reservation, name }: { reservation: Reservation; name: string }): VNode | null {
  const { task_id, state, holder } = reservation;
  if (holder.key_id !== self.value?.key_id) {
    const run = (): Promise<void> => takeBack(task_id);
    return hasRole("admin") ? (
      <ConfirmedAction verb="Take back" name={name} look="danger" done="The device is taken back." run={run}>
        <p>Its holder's console and runs end at once, and the holder is told that you took it.</p>
      </ConfirmedAction>
    ) : null;
  }
  return (
    <>
      {state === "held" && <Extend reservation={reservation} />}
      <Action run={() => call("reservations/release", { task_id })}>
        {state === "waiting" ? "Stop waiting" : "End reservation"}
      </Action>
    </>
  );
}

/** Who has reserved a device, and for that key, its console. */
export function ConsolePanel({ device }: { device: Device }): VNode {
  const { device_id, name, reservation_limit_ms = Infinity } = device;
  const holdMs = Math.min(HOLD_MS, reservation_limit_ms);
  /** The last reservation of this key that the page has seen. Its screen stays up after it has ended. */
  const last = useRef<string | undefined>(undefined);
  /** Whether the user has been waiting here for the console, and so is about to type. */
  const awaited = useRef(false);
  /** The last one that it has seen held, and so has a screen for. */
  const lastHeld = useRef<string | undefined>(undefined);
  const holderLine = useRef<HTMLParagraphElement>(null);
  const { value } = useLive(async () => {
    const [{ items }, open] = await Promise.all([
      call("reservations/list", { device_id }),
      ownReservationOf(device_id),
    ]);
    last.current = open?.task_id ?? last.current;
    if (open?.state === "held") lastHeld.current = open.task_id;
    awaited.current ||= open?.state === "waiting";
    const own = open ?? (last.current ? await call("reservations/get", { task_id: last.current }) : undefined);
    return { held: items.find(({ state }) => state === "held"), own };
  }, device_id);
  const { held, own } = value ?? {};
  const [storing, setStoring] = useState(true);
  const active = own?.state === "waiting" || own?.state === "held" ? own : undefined;

  /** Until the terminal takes the keyboard, keys that are meant for the board must not act on the page. */
  function dropKey(event: KeyboardEvent): void {
    if (event.key.length > 1 || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
  }

  async function onReserve(): Promise<void> {
    holderLine.current?.focus({ preventScroll: true });
    const { task_id } = await reserve(device_id, holdMs, storing);
    last.current = task_id;
    awaited.current = true;
    await call("reservations/get", { task_id, while_state: "waiting", wait_ms: 500 });
  }

  const others = held?.task_id === active?.task_id ? undefined : held;
  const unseen = device.holder?.reserved && !device.holder.task_id && "Someone has reserved this device.";
  const current = active?.waiting?.message ?? (active ?? held)?.summary ?? unseen;
  const text = [own !== active && own?.summary, current].filter(Boolean).join(" ");
  return (
    <Panel
      title="Console"
      aside={
        <div class="console-buttons">
          {others && <Buttons reservation={others} name={name} />}
          {active && <Buttons reservation={active} name={name} />}
          {value && !active && hasRole("runner") && (
            <>
              <label class="tick">
                <input type="checkbox" checked={storing} onChange={() => setStoring(!storing)} />
                Store its output
              </label>
              <Action run={onReserve}>Reserve for {inWords(holdMs)}</Action>
            </>
          )}
        </div>
      }
    >
      <p ref={holderLine} class="console-holder" tabIndex={-1} onKeyDown={dropKey}>
        {value && <Prose text={text || "Nobody has reserved this device. Its holder gets its serial console here."} />}
      </p>
      {own && own.task_id === lastHeld.current && (
        <LazyTerminal taskId={own.task_id} held={own === active} focus={awaited.current} />
      )}
    </Panel>
  );
}
