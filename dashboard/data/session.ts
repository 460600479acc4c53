import { signal } from "@preact/signals";
import type { Key, Role } from "../../schemas/entities/access.ts";
import type { Task } from "../../schemas/entities/task.ts";
import { messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { LOGIN_PATH } from "../../schemas/protocol/http.ts";
import { isProblem, reportUnless } from "../../system/bugs.ts";
import { beginSession, call, endSession, fetchOrThrow, session } from "./api.ts";
import { replaceAddress, route } from "./router.ts";
import { notify } from "./toasts.ts";

/** The key that the session acts as. */
export const self = signal<Key | undefined>(undefined);
export const signingIn = signal(false);

const WANTED_KEY = "muster.wanted";

/** Notes the address at which a sign-in was asked for. The login link may well open in another tab. */
export function rememberAddress(): void {
  if (route.peek().section) localStorage.setItem(WANTED_KEY, `${Date.now()} ${location.hash}`);
}

function wantedAddress(): string {
  const [, since, hash] = /^(\d+) (#\/.*)$/.exec(localStorage.getItem(WANTED_KEY) ?? "") ?? [];
  return hash && Date.now() - Number(since) < limits.loginLinkMs ? hash : "#/";
}

async function redeemLoginLink(): Promise<void> {
  const code = new URLSearchParams(location.hash.slice(1)).get("login");
  if (code === null) return;
  replaceAddress(wantedAddress());
  signingIn.value = true;
  try {
    const response = await fetchOrThrow(LOGIN_PATH, { method: "POST", body: JSON.stringify({ code }) });
    beginSession(await response.json());
    localStorage.removeItem(WANTED_KEY);
  } catch (error) {
    if (session.value) notify(`You are still signed in as before. ${messageOf(error)}`, "bad");
    else endSession(messageOf(error));
  }
  signingIn.value = false;
}

/** Trades the code of a login link for a session, now and whenever a link is pasted into this tab. */
export function startSession(): void {
  void redeemLoginLink();
  addEventListener("hashchange", redeemLoginLink);
}

export async function signOut(): Promise<void> {
  try {
    await call("dashboard/logout", {});
    endSession();
  } catch (error) {
    reportUnless(error, isProblem);
    endSession("This browser has forgotten its session, but the server could not be told to end it.");
  }
}

/** These decide what is offered. The server decides what is allowed. */
export function hasRole(needed: Exclude<Role, "viewer">): boolean {
  return self.value?.role === "admin" || self.value?.role === needed;
}

export function owns({ submitter }: Pick<Task, "submitter">): boolean {
  return hasRole("admin") || submitter === self.value?.key_id;
}
