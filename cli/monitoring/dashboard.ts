import type { Controller } from "../../client/index.ts";
import { isLoopback } from "../../schemas/protocol/http.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { relativeTime } from "../remote/tables.ts";
import { print, printJson, printToStderr } from "../terminal.ts";

/** A one-time login, at the address by which this client reached the server. It is plain HTTP only on loopback. */
export async function dashboardLink(controller: Controller): Promise<{ url: string; expires_at: string }> {
  const [{ authority }, { path, plain_http, expires_at }] = await Promise.all([
    controller.httpEndpoint(),
    controller.request("dashboard/link", {}),
  ]);
  const { url } = controller;
  const scheme = plain_http && url.startsWith("mqtts:") && isLoopback(new URL(url).hostname) ? "http" : "https";
  return { url: `${scheme}://${authority}${path}`, expires_at };
}

function hasLocalDisplay(): boolean {
  const { DISPLAY, WAYLAND_DISPLAY, SSH_CONNECTION } = process.env;
  const display = process.platform === "linux" ? DISPLAY || WAYLAND_DISPLAY : !SSH_CONNECTION;
  return Boolean(process.stdout.isTTY && display);
}

export async function dashboard(flags: RemoteFlags & { open: boolean }): Promise<void> {
  const link = await withController(flags, dashboardLink);
  if (flags.json) return printJson(link);
  printToStderr(`This link logs one browser in with your key's rights. It expires ${relativeTime(link.expires_at)}.`);
  print(link.url);
  if (!flags.open || !hasLocalDisplay()) return;
  const { default: open } = await import("open");
  await open(link.url).catch(() => printToStderr("No browser would start. Open the link yourself."));
}
