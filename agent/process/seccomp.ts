import { constants } from "node:os";
import { allocate } from "../../system/libc.ts";
import { RLIMIT_LOCKS } from "./process-marks.ts";

/** One way to call the kernel: its AUDIT_ARCH value, and its numbers for the calls that are filtered. */
export interface Abi {
  id: number;
  setrlimit: number;
  prlimit: number;
  kill: number;
  socket: number;
  socketcall?: number;
  listen: number;
  seccomp: number;
  truncate: number[];
}

const X86: Abi[] = [
  { id: 0xc000003e, setrlimit: 160, prlimit: 302, kill: 62, socket: 41, listen: 50, seccomp: 317, truncate: [76] },
  {
    id: 0x40000003,
    setrlimit: 75,
    prlimit: 340,
    kill: 37,
    socket: 359,
    listen: 363,
    seccomp: 354,
    socketcall: 102,
    truncate: [92, 193],
  },
];
const ARM: Abi[] = [
  { id: 0xc00000b7, setrlimit: 164, prlimit: 261, kill: 129, socket: 198, listen: 201, seccomp: 277, truncate: [45] },
  {
    id: 0x40000028,
    setrlimit: 75,
    prlimit: 369,
    kill: 37,
    socket: 281,
    listen: 284,
    seccomp: 383,
    truncate: [92, 193],
  },
];
/** A 64-bit kernel takes the calls of 32-bit programs too. */
export const ABIS = ({ x64: X86, ia32: X86, arm64: ARM, arm: ARM } as Record<string, Abi[]>)[process.arch];

const IO_URING_SETUP = 425;
/** Calls of the x32 ABI have this bit, and x86-64's AUDIT_ARCH. */
const X32 = 0x40000000;
const AF_UNIX = 1;
const SOCKETCALL_SOCKET = 1;

// Classic BPF over struct seccomp_data. A jump skips that many instructions.
type Instruction = [code: number, ifTrue: number, ifFalse: number, operand: number];
const NUMBER = 0;
const ARCH = 4;
const argument = (index: number): number => 16 + 8 * index;
const load = (offset: number): Instruction => [0x20, 0, 0, offset];
const skipUnless = (value: number, count: number): Instruction => [0x15, 0, count, value];
const skipIfBelow = (value: number, count: number): Instruction => [0x35, 0, count, value];
const fail = (errno: number): Instruction => [0x06, 0, 0, 0x50000 | errno];
const ALLOW: Instruction = [0x06, 0, 0, 0x7fff0000];
const NOTIFY: Instruction = [0x06, 0, 0, 0x7fc00000];

/** Runs the body if the 32 bits at an offset have the value. */
function when(offset: number, value: number, ...body: Instruction[]): Instruction[] {
  return [load(offset), skipUnless(value, body.length), ...body];
}

/** What this kernel's Landlock cannot stop. */
export interface Denials {
  truncate: boolean;
  unixSockets: boolean;
  /** Values of kill's first argument. */
  signalsTo: number[];
}

function checksFor(abi: Abi, denials: Denials): Instruction[] {
  const { EPERM, EACCES, ENOSYS } = constants.errno;
  const deny = (call: number, index: number, value: number, errno: number): Instruction[] =>
    when(NUMBER, call, ...when(argument(index), value, fail(errno)));
  const allowIfOnlyReading = when(argument(2), 0, ...when(argument(2) + 4, 0, ALLOW));
  const checks = [
    load(NUMBER),
    skipIfBelow(X32, 1),
    fail(ENOSYS),
    ...deny(abi.setrlimit, 0, RLIMIT_LOCKS, EPERM),
    ...when(NUMBER, abi.prlimit, ...allowIfOnlyReading, ...when(argument(1), RLIMIT_LOCKS, fail(EPERM))),
    ...denials.signalsTo.flatMap((target) => deny(abi.kill, 0, target, EPERM)),
  ];
  if (denials.truncate) checks.push(...abi.truncate.flatMap((call) => when(NUMBER, call, fail(EACCES))));
  if (denials.unixSockets) {
    // io_uring can make sockets too, and socketcall's arguments are out of a filter's sight.
    checks.push(...deny(abi.socket, 0, AF_UNIX, EACCES), ...when(NUMBER, IO_URING_SETUP, fail(ENOSYS)));
    if (abi.socketcall) checks.push(...deny(abi.socketcall, 0, SOCKETCALL_SOCKET, EACCES));
  }
  return [...checks, ALLOW];
}

/** An array of `struct sock_filter` that makes these denials, and keeps a process from changing its mark. */
export function buildFilter(abis: Abi[], denials: Denials): Buffer {
  return assemble([
    ...abis.flatMap((abi) => when(ARCH, abi.id, ...checksFor(abi, denials))),
    fail(constants.errno.ENOSYS),
  ]);
}

/** A filter that holds each `listen` until its listener has answered. */
export function buildListenFilter(abis: Abi[]): Buffer {
  return assemble([...abis.flatMap((abi) => when(ARCH, abi.id, ...when(NUMBER, abi.listen, NOTIFY))), ALLOW]);
}

function assemble(program: Instruction[]): Buffer {
  const filter = allocate(8 * program.length);
  for (const [index, [code, ifTrue, ifFalse, operand]] of program.entries()) {
    filter.writeUInt16LE(code, 8 * index);
    filter.writeUInt8(ifTrue, 8 * index + 2);
    filter.writeUInt8(ifFalse, 8 * index + 3);
    filter.writeUInt32LE(operand >>> 0, 8 * index + 4);
  }
  return filter;
}
