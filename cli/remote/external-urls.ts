import type { Controller } from "../../client/index.ts";
import { ingressUrl, webSocketUrl } from "../../schemas/protocol/http.ts";
import { formatJoinString, parseJoinString } from "../../schemas/protocol/join-string.ts";
import type { RouteFlags } from "./flags.ts";

/** The URLs to hand to another machine: those that the server advertises, their `wss:` forms, or an ingress. */
export async function externalUrls(controller: Controller, { websocket, ingress }: RouteFlags): Promise<string[]> {
  if (ingress) return [ingressUrl(`${ingress.host}:${ingress.port}`)];
  const { urls, http_port } = await controller.request("server/info", {});
  if (!websocket) return urls;
  const { host, port = http_port } = websocket === true ? {} : websocket;
  return [...new Set(urls.map((url) => webSocketUrl(`${host ?? new URL(url).hostname}:${port}`)))];
}

/** Returns a function that points the server's join strings at `externalUrls`. */
export async function joinRewriter(controller: Controller, flags: RouteFlags): Promise<(join: string) => string> {
  const urls = (flags.websocket || flags.ingress) && (await externalUrls(controller, flags));
  return (join) => (urls ? formatJoinString({ ...parseJoinString(join), urls }) : join);
}
