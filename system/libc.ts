import { createRequire } from "node:module";
import { getSystemErrorName } from "node:util";
import type * as Koffi from "koffi";
import { messageOf, Problem } from "../schemas/errors.ts";

type Declared = ReturnType<Koffi.LibraryHandle["func"]>;

let loaded: { koffi: typeof Koffi; symbols: Koffi.LibraryHandle } | undefined;
const declared = new Map<string, Declared>();

/** Loads at first use, so that a command which only talks to a server needs no native code. */
function library(): NonNullable<typeof loaded> {
  try {
    if (!loaded) {
      const koffi: typeof Koffi = createRequire(import.meta.url)("koffi");
      loaded = { koffi, symbols: koffi.load(null) };
    }
    return loaded;
  } catch (cause) {
    const advice = "Install Muster again on this machine, without --omit=optional.";
    throw new Problem(`Cannot load koffi, which an agent or a server needs (${messageOf(cause)}). ${advice}`, {
      cause,
    });
  }
}

/** A function of the C library or of libuv, by its prototype. */
export function cFunction(prototype: string): Declared {
  const found = declared.get(prototype) ?? library().symbols.func(prototype);
  declared.set(prototype, found);
  return found;
}

/** `errno`, as the call just made left it. */
export function lastErrno(): number {
  return library().koffi.errno();
}

function lastError(name: string): Error {
  const code = getSystemErrorName(-lastErrno());
  return Object.assign(new Error(`${name} failed with ${code}`), { code });
}

/** Passes on the result of the call just made. For -1 it throws an error with a `code`, as Node's own calls do. */
export function checked(name: string, result: number): number {
  if (result === -1) throw lastError(name);
  return result;
}

/** Makes a call that may block on another thread, and gives its result as `checked` does. */
export function callAsync(name: string, prototype: string, ...args: unknown[]): Promise<number> {
  return new Promise((resolve, reject) => {
    cFunction(prototype).async(...args, (error: unknown, result: number) => {
      // Only in this callback is errno that of the call.
      if (error || result === -1) reject(error ?? lastError(name));
      else resolve(result);
    });
  });
}

/** A machine word. A buffer is passed as its address. */
export type Word = number | bigint | Buffer;

export const WORD_BYTES = ["arm", "ia32"].includes(process.arch) ? 4 : 8;

export function wordOf(value: Word): bigint {
  return Buffer.isBuffer(value) ? library().koffi.address(value) : BigInt(value);
}

/** A system call by its number, for those that the C library has no function for. Throws as `checked` does. */
export function syscall(name: string, ...args: [number, Word, Word, Word, Word]): number {
  const call = cFunction("long syscall(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t)");
  return checked(name, call(...args.map(wordOf)));
}

export function addressOfFunction(name: string): bigint {
  return library().symbols.symbol(name);
}

/** Zeroed memory outside the JavaScript heap, so its address holds for as long as the buffer is referenced. */
export function allocate(bytes: number): Buffer {
  return Buffer.from(new ArrayBuffer(bytes));
}

/** A C array or struct of longs and pointers. The caller keeps the buffers that it points to. */
export function words(...values: Word[]): Buffer {
  const array = allocate(values.length * WORD_BYTES);
  for (const [index, value] of values.entries()) {
    if (WORD_BYTES === 8) array.writeBigUInt64LE(wordOf(value), index * 8);
    else array.writeUInt32LE(Number(wordOf(value)), index * 4);
  }
  return array;
}

export function cString(text: string): Buffer {
  const string = allocate(Buffer.byteLength(text) + 1);
  string.write(text);
  return string;
}
