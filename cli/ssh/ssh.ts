import { MusterError } from "../../schemas/errors.ts";
import { shellWord } from "../../schemas/text.ts";
import { LAB_FAULT_EXIT_CODE, UsageProblem } from "../exit-codes.ts";
import { runWhileHeld } from "../reserve/child.ts";
import { requireService } from "../reserve/forward.ts";
import { findOrReserve, type QueueFlags, releaseOrWarn, runForExitCode } from "../reserve/reservations.ts";
import { musterCommand } from "../self-invocation.ts";
import { stopSignal } from "../stop-signal.ts";
import { proxyTo } from "./proxy.ts";

interface SshFlags extends QueueFlags {
  reservation?: string;
  as?: string;
  user?: string;
  identity?: string[];
  option?: string[];
  tty?: boolean;
  service: string;
  proxy?: boolean;
}

/** Makes a host name of a device. ssh files host keys under that name, so those of two boards never collide. */
const DOMAIN = ".muster";

/** The parser drops `--`, so it takes the first word of a command for the target if there is none. */
function splitArguments(first: string | undefined, rest: string[]): { destination?: string; command: string[] } {
  const dashes = process.argv.indexOf("--");
  const onlyCommand = dashes >= 0 && process.argv.length - dashes - 1 > rest.length;
  if (first === undefined) return { command: [] };
  return onlyCommand ? { command: [first, ...rest] } : { destination: first, command: rest };
}

function parseDestination(destination: string | undefined): { user?: string; target?: string } {
  const [, user, target] = /^([\w.-]+)@(.*)$/s.exec(destination ?? "") ?? [];
  const named = user === undefined ? destination : target || undefined;
  return { user, target: named?.endsWith(DOMAIN) ? named.slice(0, -DOMAIN.length) : named };
}

/** ssh keeps the first value of each option, so the user's come before the defaults. */
function sshCommand(deviceId: string, reservationId: string, flags: SshFlags, command: string[]): string[] {
  const proxy = `${musterCommand()} ssh --proxy --service ${shellWord(flags.service)} ${reservationId}`;
  const options = [
    `ProxyCommand=${proxy.replaceAll("%", "%%")}`,
    ...(flags.option ?? []),
    `HostKeyAlias=${deviceId}${DOMAIN}`,
    "StrictHostKeyChecking=accept-new",
  ];
  return [
    "ssh",
    ...(flags.user === undefined ? [] : ["-l", flags.user]),
    ...(flags.tty ? ["-t"] : []),
    ...(flags.identity ?? []).flatMap((file) => ["-i", file]),
    ...options.flatMap((option) => ["-o", option]),
    "--",
    deviceId + DOMAIN,
    ...command,
  ];
}

export async function ssh(first: string | undefined, rest: string[], flags: SshFlags): Promise<void> {
  const { destination, command } = splitArguments(first, rest);
  const { user = flags.user, target } = parseDestination(destination);
  if (flags.proxy && command.length > 0) throw new UsageProblem("--proxy takes no command. Give that to ssh.");
  const signal = stopSignal();
  await runForExitCode(flags, signal, async (controller) => {
    const { reservation, own } = await findOrReserve(controller, target, flags, signal);
    let exitCode = command.length > 0 ? LAB_FAULT_EXIT_CODE : undefined;
    try {
      const { id, info } = reservation;
      if (info.state !== "held") throw new MusterError("conflict", info.summary);
      await requireService(controller, id, flags.service);
      if (flags.proxy) {
        await proxyTo(controller, id, flags.service, signal);
        return 0;
      }
      const argv = sshCommand(info.device_id as string, id, { ...flags, user }, command);
      const code = await runWhileHeld(reservation, argv, {}, flags, signal);
      exitCode &&= code;
      return code;
    } finally {
      await (own ? releaseOrWarn(reservation, exitCode) : reservation.detach());
    }
  });
}
