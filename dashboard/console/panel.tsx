import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Device } from "../../schemas/entities/fleet.ts";
import type { Reservation } from "../../schemas/entities/reservation.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { hasRole, self } from "../data/session.ts";
import { notifyFailure } from "../data/toasts.ts";
import { Action, ConfirmedAction } from "../ui/action.tsx";
import { Panel } from "../ui/layout.tsx";
import { Prose } from "../ui/text.tsx";

const HOLD_MS = 30 * 60_000;
/** A browser wakes a hidden tab only once a minute. */
const WAITING_LEASE_MS = 150_000;
const KEEPALIVE_MS = 20_000;

type Terminal = typeof import("./terminal.tsx").ConsoleTerminal;

/** xterm.js is fetched only by those who open a console. */
function LazyTerminal({ taskId }: { taskId: string }): VNode | null {
  const [loaded, setLoaded] = useState<{ ConsoleTerminal: Terminal } | undefined>(undefined);
  useEffect(() => void import("./terminal.tsx").then(setLoaded, notifyFailure), []);
  return loaded ? <loaded.ConsoleTerminal key={taskId} taskId={taskId} /> : null;
}

function Buttons({ reservation, name }: { reservation: Reservation; name: string }): VNode | null {
  const { task_id, state, holder, ends_at } = reservation;
  if (holder.key_id !== self.value?.key_id) {
    const run = (): Promise<unknown> => call("reservations/release", { task_id, take_back: true });
    return hasRole("admin") ? (
      <ConfirmedAction verb="Take back" name={name} look="danger" done="The device is taken back." run={run}>
        <p>Its holder's console and runs end at once, and the holder is told that you took it.</p>
      </ConfirmedAction>
    ) : null;
  }
  const extend = (): Promise<unknown> =>
    call("reservations/extend", { task_id, for_ms: Math.max(0, Date.parse(ends_at as string) - Date.now()) + HOLD_MS });
  return (
    <>
      {ends_at && <Action run={extend}>30 more minutes</Action>}
      <Action run={() => call("reservations/release", { task_id })}>
        {state === "waiting" ? "Stop waiting" : "End reservation"}
      </Action>
    </>
  );
}

/** Who has reserved a device, and for that key, its console. */
export function ConsolePanel({ device: { device_id, name } }: { device: Device }): VNode {
  /** The last reservation of this key that the page has seen. Its screen stays up after it has ended. */
  const [ownId, setOwnId] = useState<string | undefined>(undefined);
  const { value } = useLive(async () => {
    const held = (await call("reservations/list", { device_id })).items.find(({ state }) => state === "held");
    const own = ownId === undefined ? undefined : await call("reservations/get", { task_id: ownId });
    if (held && held.holder.key_id === self.value?.key_id && own?.state !== "waiting") setOwnId(held.task_id);
    return { held, own };
  }, `${device_id} ${ownId}`);
  const { held, own } = value ?? {};
  const active = own?.state === "waiting" || own?.state === "held" ? own : undefined;
  const waitingId = active?.state === "waiting" && active.task_id;

  useEffect(() => {
    if (!waitingId) return;
    // The next keepalive makes up for one that was lost, and the panel shows a reservation that has ended.
    const renew = (): unknown => call("tasks/keepalive", { task_id: waitingId }).catch(ignoring(isProblem));
    const timer = setInterval(renew, KEEPALIVE_MS);
    return () => clearInterval(timer);
  }, [waitingId]);

  async function reserve(): Promise<void> {
    const terms = { device_id, for_ms: HOLD_MS, waiting_lease_ms: WAITING_LEASE_MS };
    const { task_id } = await call("reservations/create", terms);
    await call("reservations/get", { task_id, while_state: "waiting", wait_ms: 500 });
    setOwnId(task_id);
  }

  const shown = active ?? held;
  const text = [own !== active && own?.summary, active?.waiting?.message ?? shown?.summary].filter(Boolean).join(" ");
  return (
    <Panel
      title="Console"
      aside={
        <div class="console-buttons">
          {shown && <Buttons reservation={shown} name={name} />}
          {!active && hasRole("runner") && <Action run={reserve}>Reserve for 30 minutes</Action>}
        </div>
      }
    >
      <p class="console-holder">
        <Prose
          text={
            text.replace(/ \(k_\w+\)/g, "") ||
            "Nobody has reserved this device. Its holder gets its serial console here."
          }
        />
      </p>
      {own?.started_at && <LazyTerminal taskId={own.task_id} />}
    </Panel>
  );
}
