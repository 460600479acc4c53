import { getSystemErrorName } from "node:util";
import { addressOfFunction, allocate, cFunction, WORD_BYTES, type Word, wordOf, words } from "../../system/libc.ts";

/** More than `ucontext_t` takes anywhere: the largest, on Arm64, is 4,560 bytes. */
const CONTEXT_BYTES = 8192;
const STACK_BYTES = 64 * 1024;

/** A function of the C library, and its arguments. */
export type Call = [name: string, ...args: Word[]];

interface Frame {
  context: Buffer;
  stack: Buffer;
}

/** Only one thread runs at a time, so each uses the memory of the last. */
const frames: Frame[] = [];

/**
 * Makes the calls in order on a new thread, and returns once that has ended. Their results are lost and a failure
 * stops nothing, so the caller must check the effect.
 *
 * Landlock, seccomp and capabilities bind the calling thread for good, and Node runs no code between fork and exec.
 * A Worker would do, at the price of a second Node start for each attempt. Here each call is a makecontext(3) context
 * whose successor is the next call, so the thread needs no code of ours.
 */
export function callOnNewThread(calls: Call[]): void {
  const all: Call[] = [...calls, ["pthread_exit", 0]];
  while (frames.length < all.length)
    frames.push({ context: allocate(CONTEXT_BYTES), stack: Buffer.allocUnsafeSlow(STACK_BYTES) });
  for (const [index, [name, ...args]] of all.entries()) {
    const { context, stack } = frames[index] as Frame;
    cFunction("int getcontext(void *)")(context);
    // After uc_flags, on every Linux port: uc_link, then uc_stack's address, flags and size.
    words(frames[index + 1]?.context ?? 0, stack, 0, STACK_BYTES).copy(context, WORD_BYTES);
    // Linux passes variadic words as it does declared ones, and koffi is much faster with those.
    const makecontext = cFunction(`void makecontext(void *, void *, int${", uintptr_t".repeat(args.length)})`);
    makecontext(context, addressOfFunction(name), args.length, ...args.map(wordOf));
  }
  const thread = [0];
  const create = cFunction("int pthread_create(_Out_ uintptr_t *, void *, void *, void *)");
  const error: number = create(thread, null, addressOfFunction("setcontext"), frames[0]?.context);
  if (error !== 0) throw new Error(`pthread_create failed with ${getSystemErrorName(-error)}`);
  cFunction("int pthread_join(uintptr_t, void *)")(thread[0], null);
  // The thread had only addresses, so this use keeps its arguments from being garbage collected until now.
  all.length = 0;
}
