import { once } from "node:events";
import { type IncomingMessage, request as requestPlainly } from "node:http";
import { request as requestSecurely } from "node:https";
import { BlockList, isIP, type Socket } from "node:net";
import { unescape as percentDecode } from "node:querystring";
import type { TLSSocket } from "node:tls";
import { getProxyForUrl } from "proxy-from-env";
import { authorityOf, bareHostname, isLoopback, portOf } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { causeOf, HopFailed } from "./hops.ts";
import { HOW_TO_TRUST, systemTrust } from "./system-trust.ts";

const FORM = "http://USER:PASSWORD@HOST:PORT";
const BYPASS = "If the server needs no proxy, add its name to NO_PROXY.";

/** No error quotes the setting, which may hold a password. */
function parseProxy(setting: string, url: string): URL {
  const proxy = URL.parse(setting.includes("://") ? setting : `http://${setting}`);
  if (proxy && /^https?:$/.test(proxy.protocol) && proxy.pathname === "/" && !proxy.search && !proxy.hash) return proxy;
  const advice = `Write it as ${FORM}, with any punctuation in the login percent-encoded, or with no login.`;
  throw new HopFailed("proxy", url, "HTTPS_PROXY is not the URL of an HTTP proxy", advice);
}

function inExemptSubnet(address: string): boolean {
  const subnets = new BlockList();
  const familyOf = (ip: string): "ipv4" | "ipv6" => (isIP(ip) === 4 ? "ipv4" : "ipv6");
  for (const entry of (process.env.no_proxy || process.env.NO_PROXY || "").split(/[,\s]/)) {
    const [, network = "", bits] = /^([^/]+)(?:\/(\d+))?$/.exec(entry) ?? [];
    const width = isIP(network) === 4 ? 32 : 128;
    const prefix = Number(bits ?? width);
    if (isIP(network) && prefix <= width) subnets.addSubnet(network, prefix, familyOf(network));
  }
  return subnets.check(address, familyOf(address));
}

/** The library matches NO_PROXY's names and ports. As in curl, an entry may also be a parent domain or a subnet. */
function isExempt(url: string, proxy: URL): boolean {
  const { hostname } = new URL(url);
  const listed = (name: string): boolean => !getProxyForUrl(`https://${name}:${portOf(url)}`);
  // On another machine, a loopback address would mean that machine.
  if (isLoopback(hostname) && !isLoopback(proxy.hostname)) return true;
  if (isIP(bareHostname(url))) return listed(hostname) || inExemptSubnet(bareHostname(url));
  return hostname.split(".").some((_, index, labels) => listed(labels.slice(index).join(".")));
}

function refusal(url: string, proxy: URL, status: number | undefined): HopFailed {
  const cause = `${proxy.host} answered ${status}`;
  if (status === 407 || status === 401) {
    const advice = proxy.username ? "Check the user and password in HTTPS_PROXY." : `Set HTTPS_PROXY to ${FORM}.`;
    return new HopFailed("proxy login", url, cause, advice);
  }
  const advice =
    status === 403
      ? "It forbids this name or port. Many proxies allow only 443: see --websocket."
      : "Check that the server is running, and that the proxy can reach it.";
  return new HopFailed("proxy", url, cause, `${advice} ${BYPASS}`);
}

/** A CONNECT tunnel through the proxy that `setting` names. Undefined if NO_PROXY exempts the URL. */
export async function tunnelIfProxied(setting: string, url: string, signal: AbortSignal): Promise<Socket | undefined> {
  // An exempt server stays within reach even if the setting is unusable.
  if (!getProxyForUrl(`https://${authorityOf(url)}`)) return undefined;
  const proxy = parseProxy(setting, url);
  if (isExempt(url, proxy)) return undefined;
  const secure = proxy.protocol === "https:";
  const host = bareHostname(proxy.href);
  const login = Buffer.from(percentDecode(`${proxy.username}:${proxy.password}`)).toString("base64");
  const request = (secure ? requestSecurely : requestPlainly)({
    host,
    port: proxy.port,
    method: "CONNECT",
    path: authorityOf(url),
    headers: { host: authorityOf(url), ...(proxy.username && { "proxy-authorization": `Basic ${login}` }) },
    agent: false,
    ...(secure && {
      secureContext: systemTrust("proxy", url),
      servername: isIP(host) ? "" : host,
      // Spelt out, so that NODE_TLS_REJECT_UNAUTHORIZED cannot send the login to an unverified proxy.
      rejectUnauthorized: true,
    }),
  });
  request.on("error", ignoring(isLibraryError)).end();
  const [{ statusCode }, socket] = (await once(request, "connect", { signal }).catch((error: unknown) => {
    const untrusted = (request.socket as TLSSocket | null)?.authorizationError;
    request.destroy();
    const advice = untrusted
      ? `The proxy has no certificate that this system trusts. ${HOW_TO_TRUST}`
      : `Check HTTPS_PROXY, and that the proxy is running. ${BYPASS}`;
    throw new HopFailed("proxy", url, `${causeOf(error, signal)} from ${proxy.host}`, advice);
  })) as [IncomingMessage, Socket];
  socket.on("error", ignoring(isLibraryError));
  if (statusCode === 200) return socket;
  socket.destroy();
  throw refusal(url, proxy, statusCode);
}
