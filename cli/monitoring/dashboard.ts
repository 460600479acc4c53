import type { Controller } from "../../client/index.ts";
import { connectVerified } from "../../client/transport/pinning.ts";
import { Problem } from "../../schemas/errors.ts";
import { authorityOf, isLoopback } from "../../schemas/protocol/http.ts";
import type { RemoteFlags } from "../remote/flags.ts";
import { withController } from "../remote/requests.ts";
import { relativeTime } from "../remote/tables.ts";
import { print, printJson, printToStderr } from "../terminal.ts";

const CHECK_MS = 3000;

/** A one-time login, at the address by which this client reached the server. It is plain HTTP only on loopback. */
export async function dashboardLink(controller: Controller): Promise<{ url: string; expires_at: string }> {
  const [{ http_port }, { path, plain_http, expires_at }] = await Promise.all([
    controller.request("server/info", {}),
    controller.request("dashboard/link", {}),
  ]);
  const { url } = controller;
  if (!url.startsWith("mqtts:")) return { url: `https://${authorityOf(url)}${path}`, expires_at };
  const { hostname } = new URL(url);
  const scheme = plain_http && isLoopback(hostname) ? "http" : "https";
  return { url: `${scheme}://${hostname}:${http_port}${path}`, expires_at };
}

/** The MQTT port serves no browser, and a tunnel to it says nothing about the HTTP port. */
async function warnIfOutOfReach({ url, direct, profile }: Controller, link: string): Promise<void> {
  if (direct || !url.startsWith("mqtts:")) return;
  const route = { url: `wss://${new URL(link).host}`, ca: profile.ca };
  try {
    (await connectVerified(route, "http", AbortSignal.timeout(CHECK_MS))).destroy();
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    printToStderr(error.message);
    printToStderr("The link needs the server's HTTP port. Forward that too, or use a key made with --websocket.");
  }
}

function hasLocalDisplay(): boolean {
  const { DISPLAY, WAYLAND_DISPLAY, SSH_CONNECTION } = process.env;
  const display = process.platform === "linux" ? DISPLAY || WAYLAND_DISPLAY : !SSH_CONNECTION;
  return Boolean(process.stdout.isTTY && display);
}

export async function dashboard(flags: RemoteFlags & { open: boolean }): Promise<void> {
  const link = await withController(flags, async (controller) => {
    const made = await dashboardLink(controller);
    await warnIfOutOfReach(controller, made.url);
    return made;
  });
  if (flags.json) return printJson(link);
  printToStderr(`This link logs one browser in with your key's rights. It expires ${relativeTime(link.expires_at)}.`);
  print(link.url);
  if (!flags.open || !hasLocalDisplay()) return;
  const { default: open } = await import("open");
  await open(link.url).catch(() => printToStderr("No browser would start. Open the link yourself."));
}
