import { closeSync, readlinkSync } from "node:fs";
import { allocate, cFunction, syscall, words } from "../../system/libc.ts";
import type { Call } from "./native-thread.ts";
import { type Abi, buildListenFilter } from "./seccomp.ts";
import { entriesOf, ifReachable, textOf } from "./try-read.ts";

// From linux/seccomp.h. The pidfd calls have the same numbers on every architecture.
const SET_MODE_FILTER = 1;
const FLAG_NEW_LISTENER = 8;
const RECEIVE = 0xc0502100;
const SEND = 0xc0182101;
const REQUEST = { pid: 8, firstArgument: 32, bytes: 80 };
const RESPONSE = { error: 16, flags: 20, bytes: 24 };
const CONTINUE = 1;
const PIDFD_OPEN = 434;
const PIDFD_GETFD = 438;
const POLLIN = 1;
const EACCES = 13;
const POLL_MS = 25;

/** Sees each socket of a sandbox just before it listens. */
export interface ListenObserver {
  /** Gets a descriptor that lasts for the call. If it throws, the socket may not listen. */
  inspect(socket: number): void;
  /** A socket could not be inspected, and was not allowed to listen. */
  onFailure(error: unknown): void;
}

function notifiers(): number[] {
  const isNotifier = (fd: string): boolean =>
    ifReachable(() => readlinkSync(`/proc/self/fd/${fd}`)) === "anon_inode:seccomp notify";
  return entriesOf("/proc/self/fd").flatMap(({ name }) => (isNotifier(name) ? Number(name) : []));
}

function inspect(thread: number, descriptor: number, observer: ListenObserver): void {
  const pid = /^Tgid:\s(\d+)/m.exec(textOf(`/proc/${thread}/status`))?.[1] ?? thread;
  const pidfd = syscall("pidfd_open", PIDFD_OPEN, Number(pid), 0, 0, 0);
  let socket: number | undefined;
  try {
    socket = syscall("pidfd_getfd", PIDFD_GETFD, pidfd, descriptor, 0, 0);
    observer.inspect(socket);
  } finally {
    closeSync(pidfd);
    if (socket !== undefined) closeSync(socket);
  }
}

function answer(notifier: number, observer: ListenObserver): void {
  const ioctl = cFunction("int ioctl(int, unsigned long, void *)");
  const [request, response] = [allocate(REQUEST.bytes), allocate(RESPONSE.bytes)];
  // This, and the answer, fail only if a signal has ended the program's call.
  if (ioctl(notifier, RECEIVE, request) !== 0) return;
  request.copy(response, 0, 0, 8);
  try {
    inspect(request.readUInt32LE(REQUEST.pid), request.readUInt32LE(REQUEST.firstArgument), observer);
    response.writeUInt32LE(CONTINUE, RESPONSE.flags);
  } catch (error) {
    response.writeInt32LE(-EACCES, RESPONSE.error);
    // These mean that the program has ended, or gave no socket.
    if (!["ESRCH", "EBADF", "ENOTSOCK"].includes((error as NodeJS.ErrnoException).code ?? ""))
      observer.onFailure(error);
  }
  ioctl(notifier, SEND, response);
}

/** Answers until no process has the filter. Node cannot wait on such a descriptor, so it is polled. */
function serve(notifier: number, observer: ListenObserver): void {
  const poll = allocate(8);
  poll.writeInt32LE(notifier, 0);
  poll.writeInt16LE(POLLIN, 4);
  const timer = setInterval(() => {
    if (cFunction("int poll(void *, unsigned long, int)")(poll, 1, 0) !== 1) return;
    if (poll.readInt16LE(6) & POLLIN) return answer(notifier, observer);
    clearInterval(timer);
    closeSync(notifier);
  }, POLL_MS).unref();
}

/**
 * Makes each `listen` of a sandbox wait for the observer. Make `call` on the thread that starts the sandbox, and then,
 * in the same tick, call `start`. That says whether the kernel took the filter.
 */
export function observeListens(abis: Abi[], observer: ListenObserver): { call: Call; start(): boolean } {
  const filter = buildListenFilter(abis);
  const earlier = notifiers();
  const { seccomp } = abis[["x64", "arm64"].includes(process.arch) ? 0 : 1] as Abi;
  return {
    call: ["syscall", seccomp, SET_MODE_FILTER, FLAG_NEW_LISTENER, words(filter.length / 8, filter)],
    start() {
      // C had only the filter's address, so this use keeps it from being garbage collected until now.
      filter.fill(0);
      // The call's result is lost with its thread, but the descriptor that it made is the agent's.
      const notifier = notifiers().find((fd) => !earlier.includes(fd));
      if (notifier !== undefined) serve(notifier, observer);
      return notifier !== undefined;
    },
  };
}
