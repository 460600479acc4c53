import { useEffect, useRef } from "preact/hooks";
import type { Reservation } from "../../schemas/entities/reservation.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { call } from "./api.ts";
import { useLive } from "./live.ts";
import { hasRole } from "./session.ts";
import { notify } from "./toasts.ts";

/** A browser wakes a hidden tab only once a minute. */
const WAITING_LEASE_MS = 150_000;
const KEEPALIVE_MS = 20_000;
const STORAGE_KEY = "muster.reservations";
const REMEMBERED = 32;

/** The latest reservations that this browser asked for. It keeps their places, and not those of the key's scripts. */
function madeHere(): string[] {
  return localStorage.getItem(STORAGE_KEY)?.split(" ") ?? [];
}

export async function ownReservations(filter: { device_id?: string; selector?: string } = {}): Promise<Reservation[]> {
  return hasRole("runner") ? (await call("reservations/list", { ...filter, own: true })).items : [];
}

/** This key's reservation of a device: the one that holds it, or else one that waits for it. */
export async function ownReservationOf(device_id: string): Promise<Reservation | undefined> {
  const [holding, all] = await Promise.all([ownReservations({ device_id }), ownReservations()]);
  return [...holding, ...all].find((each) => each.device_id === device_id && each.state !== "ending");
}

/** Queues for a device, unless this key has already done so, as from another tab. */
export async function reserve(device_id: string, for_ms: number, keep_console = true): Promise<Reservation> {
  const earlier = await ownReservationOf(device_id);
  if (earlier) return earlier;
  const made = await call("reservations/create", {
    device_id,
    for_ms,
    keep_console,
    waiting_lease_ms: WAITING_LEASE_MS,
  });
  localStorage.setItem(STORAGE_KEY, [...madeHere(), made.task_id].slice(-REMEMBERED).join(" "));
  return made;
}

/** Tells the holder of a change that they did not make themselves. */
async function announce(before: Reservation, now: Reservation | undefined): Promise<void> {
  const { task_id, state, device_id, device_name } = before;
  const ownChoice = madeHere().includes(task_id);
  if (now?.state === "held") {
    const looking = device_id && location.hash.includes(device_id);
    if (state === "waiting" && ownChoice && device_id && !looking)
      notify(`${device_id} is yours now. Its page has the console.`, "warn", { [device_id]: device_name ?? device_id });
    return;
  }
  if (now?.state === "waiting") return;
  const [ended, { history }] = await Promise.all([
    call("reservations/get", { task_id }),
    call("tasks/get", { task_id }),
  ]);
  const by = history.findLast(({ event }) => event === "request_stop" || event === "cancel")?.by;
  const takenBack = by?.startsWith("k_");
  if (by !== ended.holder.key_id && (ownChoice || takenBack)) notify(ended.summary, "warn");
}

/** On every page: keeps this browser's places in queues, and says when a reservation begins or is ended. */
export function useOwnReservations(keyId: string | undefined): void {
  const { value } = useLive(ownReservations, keyId ?? "");
  const open = useRef<Reservation[]>([]);
  useEffect(() => {
    if (!value) return;
    for (const before of open.current) {
      const now = value.find(({ task_id }) => task_id === before.task_id);
      announce(before, now).catch(ignoring(isProblem));
    }
    open.current = value.filter(({ state }) => state === "waiting" || state === "held");
  }, [value]);

  const waiting = (value ?? []).flatMap(({ task_id, state }) =>
    state === "waiting" && madeHere().includes(task_id) ? task_id : [],
  );
  useEffect(() => {
    // The next keepalive makes up for one that was lost.
    const renew = (): unknown =>
      waiting.map((task_id) => call("tasks/keepalive", { task_id }).catch(ignoring(isProblem)));
    renew();
    const timer = setInterval(renew, KEEPALIVE_MS);
    return () => clearInterval(timer);
  }, [waiting.join()]);
}
