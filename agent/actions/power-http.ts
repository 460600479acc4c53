// The requests to a networked switch. Its address and credentials may be vars, so no error quotes them.
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { request as httpRequest, type IncomingMessage } from "node:http";
import { request as httpsRequest } from "node:https";
import { Problem } from "../../schemas/errors.ts";
import { fillInVars, type Vars } from "../config/device-values.ts";
import type { HttpPower } from "../config/power-schema.ts";

const MOST_BYTES = 64 * 1024;
const JSON_TYPE = "application/json";
const FORM_TYPE = "application/x-www-form-urlencoded";

type Request = HttpPower["on"];

interface Answer {
  status: number;
  challenges: string[];
  text: string;
}

/** After the host, a var is escaped, so that a password may hold & or #. */
function urlOf(template: string, vars: Vars): URL {
  const [, scheme = "", userInfo = "", host = "", rest = ""] =
    /^(\w+:\/\/)([^/?]*@)?([^/?]*)(.*)$/.exec(template) ?? [];
  const escaped = (text: string): string => fillInVars(text, vars, encodeURIComponent);
  const text = scheme + escaped(userInfo) + fillInVars(host, vars) + escaped(rest);
  if (!URL.canParse(text)) throw new Problem("Its vars do not make a URL. Check them in the host's config.");
  return new URL(text);
}

function contentTypeOf(body: string): string {
  if (/^\s*(\[|\{\s*["}])/.test(body)) return JSON_TYPE;
  return /^[\w.%-]+=/.test(body) ? FORM_TYPE : "text/plain";
}

function escapeFor(contentType: string): (value: string) => string {
  if (contentType.includes("json")) return (value) => JSON.stringify(value).slice(1, -1);
  return contentType.startsWith(FORM_TYPE) ? encodeURIComponent : String;
}

/** The answer to a Digest challenge (RFC 7616), which a Shelly and many PDUs send. */
function digest(challenge: string, [username, password]: [string, string], method: string, uri: string): string {
  const pairs = [...challenge.matchAll(/(\w+)=(?:"([^"]*)"|([^\s,]+))/g)];
  const { realm, nonce, opaque, qop, algorithm = "MD5" } = Object.fromEntries(pairs.map(([, k, a, b]) => [k, a ?? b]));
  if (!/^(MD5|SHA-256)$/i.test(algorithm)) throw new Problem("The switch asks for an unknown kind of digest.");
  const hash = (...parts: string[]): string =>
    createHash(algorithm.replace("-", "")).update(parts.join(":")).digest("hex");
  const [count, cnonce] = ["00000001", randomBytes(12).toString("hex")];
  const protection = qop ? [count, cnonce, "auth"] : [];
  const response = hash(hash(username, realm, password), nonce, ...protection, hash(method, uri));
  const quoted = Object.entries({ username, realm, nonce, uri, response, opaque }).flatMap(([key, value]) =>
    value === undefined ? [] : `${key}=${JSON.stringify(value)}`,
  );
  const counted = qop ? ["qop=auth", `nc=${count}`, `cnonce="${cnonce}"`] : [];
  return `Digest ${[...quoted, `algorithm=${algorithm}`, ...counted].join(", ")}`;
}

/** It goes through no proxy and follows no redirect, so it reaches only what the config names. */
async function send(
  url: URL,
  options: { method: string; headers: Record<string, string>; signal: AbortSignal },
  body: string | undefined,
): Promise<Answer> {
  try {
    const request = (url.protocol === "https:" ? httpsRequest : httpRequest)(url, { ...options, agent: false });
    let response: IncomingMessage | undefined;
    request.on("error", (error) => response?.destroy(error)).end(body);
    [response] = (await once(request, "response")) as [IncomingMessage];
    let text = "";
    for await (const chunk of response.setEncoding("utf8")) {
      text += chunk;
      if (text.length >= MOST_BYTES) break;
    }
    return { status: response.statusCode ?? 0, challenges: response.headersDistinct["www-authenticate"] ?? [], text };
  } catch (error) {
    options.signal.throwIfAborted();
    const { code } = error as NodeJS.ErrnoException;
    if (!code) throw error;
    throw new Problem(`The request to the switch failed (${code}). Check its address in the host's config.`);
  }
}

/** Resolves with the start of the answer's body. Rejects with a Problem unless its status is a success. */
export async function askSwitch(http: HttpPower, request: Request, vars: Vars, signal: AbortSignal): Promise<string> {
  const fill = (text: string): string => fillInVars(text, vars);
  const url = urlOf(request.url, vars);
  const headers = Object.fromEntries(Object.entries(http.headers ?? {}).map(([k, v]) => [k.toLowerCase(), fill(v)]));
  let { body } = request;
  if (body !== undefined) {
    headers["content-type"] ??= contentTypeOf(body);
    body = fillInVars(body, vars, escapeFor(headers["content-type"]));
    headers["content-length"] = `${Buffer.byteLength(body)}`;
  }
  const method = request.method ?? (request === http.status ? undefined : http.method) ?? (body ? "POST" : "GET");
  let answer = await send(url, { method, headers, signal }, body);
  // Credentials wait for a challenge, so that a switch that takes a digest is never sent the password itself.
  if (answer.status === 401 && http.username !== undefined) {
    const credentials: [string, string] = [fill(http.username), fill(http.password ?? "")];
    const challenge = answer.challenges.find((each) => /^Digest /i.test(each));
    headers.authorization = challenge
      ? digest(challenge, credentials, method, url.pathname + url.search)
      : `Basic ${Buffer.from(credentials.join(":")).toString("base64")}`;
    answer = await send(url, { method, headers, signal }, body);
  }
  if (answer.status >= 200 && answer.status < 300) return answer.text;
  const setting = [401, 403].includes(answer.status) ? "username and password" : "URL";
  throw new Problem(`The switch answered with HTTP ${answer.status}. Check its ${setting} in the host's config.`);
}
