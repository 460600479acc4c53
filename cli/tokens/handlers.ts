import type { Controller, Request, Result, Token } from "../../client/index.ts";
import { Problem } from "../../schemas/errors.ts";
import type { Labels } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import { installLine } from "../../schemas/protocol/install-line.ts";
import { shellWord } from "../../schemas/text.ts";
import { runBulk } from "../remote/bulk.ts";
import { joinRewriter } from "../remote/external-urls.ts";
import type { RemoteFlags, RouteFlags } from "../remote/flags.ts";
import { chunks, collect, withController } from "../remote/requests.ts";
import { type Columns, formatLabels, printList, relativeTime } from "../remote/tables.ts";
import { print, printJson, printToStderr } from "../terminal.ts";
import { readTokenFile } from "./token-file.ts";

interface TokenTermsFlags extends RemoteFlags {
  ttl?: number;
  label?: Labels;
}

interface TokenCreateFlags extends TokenTermsFlags, RouteFlags {
  count?: number;
  recover?: string;
}

/** Small enough that a request fits in a packet even with many labels on each line. */
const TOKENS_PER_IMPORT = 250;

const columns: Columns<Token> = {
  TOKEN: ({ token_id }) => token_id,
  STATE: ({ state }) => state,
  CREATED: ({ created_at }) => relativeTime(created_at),
  EXPIRES: ({ state, expires_at }) =>
    state === "unused" || state === "expired" ? relativeTime(expires_at) : undefined,
  HOST: ({ used_by, recovers }) => used_by ?? (recovers && `recovers ${recovers}`),
  LABELS: ({ labels }) => formatLabels(labels),
};

function termsOf({ ttl, label }: TokenTermsFlags): Request<"tokens/create"> {
  return { ttl_seconds: ttl && Math.ceil(ttl / 1000), labels: label };
}

type IssuedToken = Result<"tokens/create"> & { install: string };

/** Returns a function that points a token at the addresses that the flags ask for, and adds its install line. */
async function tokenFinisher(
  controller: Controller,
  flags: RouteFlags,
): Promise<(made: Result<"tokens/create">) => IssuedToken> {
  const [rewrite, { installer_sha256 }] = await Promise.all([
    joinRewriter(controller, flags),
    controller.request("server/release", {}),
  ]);
  return (made) => {
    const join = rewrite(made.join);
    return { ...made, join, install: installLine(installer_sha256, join) };
  };
}

function warnIfLoopback(join: string): void {
  if (!/^muster(\+wss)?:\/\/(127\.[\d.]+|localhost|\[::1\]):\d+\//.test(join)) return;
  printToStderr(
    "\nThat address works on the server's machine alone. For others, start the server with --listen 0.0.0.0.",
  );
}

/** Prints each batch as it comes, so that a failure halfway loses no token that was made. */
async function createMany(controller: Controller, count: number, flags: TokenCreateFlags): Promise<void> {
  const made: IssuedToken[] = [];
  const finish = await tokenFinisher(controller, flags);
  try {
    while (made.length < count) {
      const batch = Math.min(limits.tokensPerRequest, count - made.length);
      const reply = await controller.request("tokens/create-many", { ...termsOf(flags), count: batch });
      const items = reply.items.map(finish);
      made.push(...items);
      if (!flags.json) print(items.map(({ join }) => join).join("\n"));
    }
  } finally {
    if (flags.json) printJson(made);
  }
}

export function create(flags: TokenCreateFlags): Promise<void> {
  return withController(flags, async (controller) => {
    if (flags.count) return createMany(controller, flags.count, flags);
    const reference = flags.recover;
    const host = reference === undefined ? undefined : await controller.request("hosts/resolve", { reference });
    const finish = await tokenFinisher(controller, flags);
    const made = finish(await controller.request("tokens/create", { ...termsOf(flags), recovers: host?.host_id }));
    if (flags.json) return printJson(made);
    const machine = host ? `the machine that takes over ${host.host_id}` : "the machine that is to join";
    printToStderr(
      `Token ${made.token_id} works once, expires ${relativeTime(made.expires_at)}, and is not shown again.`,
    );
    printToStderr(`Run this on ${machine}. It needs curl and Node. With sudo in front, it installs a service.\n`);
    printToStderr(made.install);
    printToStderr("\nOr, if Muster is installed there:\n");
    print(`muster agent --join ${shellWord(made.join)}`);
    warnIfLoopback(made.join);
  });
}

export async function importFile(path: string, flags: TokenTermsFlags): Promise<void> {
  const { ttl_seconds, labels } = termsOf(flags);
  const entries = (await readTokenFile(path)).map((entry) => ({ ...entry, labels: { ...labels, ...entry.labels } }));
  if (entries.length === 0) throw new Problem(`${path} holds no token. Put one on each line.`);
  await withController(flags, async (controller) => {
    const total = { added: 0, known: 0 };
    for (const tokens of chunks(entries, TOKENS_PER_IMPORT)) {
      const { added, known } = await controller.request("tokens/import", { ttl_seconds, tokens });
      total.added += added;
      total.known += known;
    }
    if (flags.json) printJson(total);
    else print(`Tokens added: ${total.added}. Known already, and left as they were: ${total.known}.`);
  });
}

export function joinString(flags: RemoteFlags & RouteFlags): Promise<void> {
  return withController(flags, async (controller) => {
    const rewrite = await joinRewriter(controller, flags);
    const join = rewrite((await controller.request("server/info", {})).join);
    if (flags.json) printJson({ join });
    else print(join);
  });
}

export function installer(flags: RemoteFlags & RouteFlags & { agent?: boolean }): Promise<void> {
  return withController(flags, async (controller) => {
    const rewrite = await joinRewriter(controller, flags);
    const join = rewrite((await controller.request("server/info", {})).join);
    const { version, installer_sha256 } = await controller.request("server/release", {});
    const install = installLine(installer_sha256, join, !flags.agent);
    if (flags.json) return printJson({ version, install });
    print(install);
    warnIfLoopback(join);
  });
}

export function list(flags: RemoteFlags & { state?: Token["state"] }): Promise<void> {
  return withController(flags, async (controller) => {
    const tokens = (await collect(controller.list("tokens/list")))
      .filter(({ state }) => flags.state === undefined || state === flags.state)
      .sort((one, other) => Date.parse(one.created_at) - Date.parse(other.created_at));
    printList(flags, tokens, columns, "There are no such tokens. Make one with `muster token create`.");
  });
}

export function cancel(references: string[], flags: RemoteFlags): Promise<void> {
  return runBulk({ operation: "tokens/cancel", columns }, references, flags);
}
