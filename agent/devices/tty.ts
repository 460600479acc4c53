import { close, constants, fstatSync, open, statSync } from "node:fs";
import { promisify } from "node:util";
import type { SerialSettings } from "../../schemas/protocol/stream.ts";
import { allocate, callAsync, cFunction, checked } from "../../system/libc.ts";
import { ifReachable } from "../process/try-read.ts";

/** The numbers here are those of Linux's asm-generic headers, which these processors use. */
export const TTY_SUPPORTED =
  process.platform === "linux" && ["x64", "ia32", "arm64", "arm", "riscv64", "loong64"].includes(process.arch);

const REQUESTS = {
  TCFLSH: 0x540b,
  TIOCNXCL: 0x540d,
  TIOCMGET: 0x5415,
  TIOCMSET: 0x5418,
  TIOCSBRK: 0x5427,
  TIOCCBRK: 0x5428,
  TCGETS2: 0x802c542a,
  TCSETS2: 0x402c542b,
};
const IOCTL = "int ioctl(int, unsigned long, void *)";
const TCIOFLUSH = 2;
const LOCK = { exclusive: 2, noWait: 4, release: 8 };
const F_DUPFD_CLOEXEC = 1030;
const LINE_BITS = { dtr: 0x2, rts: 0x4, cts: 0x20, dcd: 0x40, dsr: 0x100 };

/** Offsets in struct termios2. */
const TERMIOS = { iflag: 0, oflag: 4, cflag: 8, lflag: 12, vtime: 22, vmin: 23, ispeed: 36, ospeed: 40, bytes: 44 };
const IFLAG = { IGNPAR: 0o4, IXON: 0o2000, IXOFF: 0o10000 };
const CFLAG = { CSTOPB: 0o100, CREAD: 0o200, PARENB: 0o400, PARODD: 0o1000, HUPCL: 0o2000, CLOCAL: 0o4000 };
const CRTSCTS = 0x80000000;
const ECHO = 0o10;
const BOTHER = 0o10000;
/** The rates that have codes, from 1 and from BOTHER + 1. Most tools can read no other rate back. */
const LOW_RATES = [50, 75, 110, 134, 150, 200, 300, 600, 1200, 1800, 2400, 4800, 9600, 19_200, 38_400];
const HIGH_RATES = [
  57_600, 115_200, 230_400, 460_800, 500_000, 576_000, 921_600, 1_000_000, 1_152_000, 1_500_000, 2_000_000, 2_500_000,
  3_000_000, 3_500_000, 4_000_000,
];
/** A UART cannot talk to one whose rate is further off than this. */
const RATE_TOLERANCE = 0.05;

export type ModemLines = Record<keyof typeof LINE_BITS, boolean>;

function controlFlags({ baud, data_bits, parity, stop_bits, flow_control }: SerialSettings): number {
  const rate = LOW_RATES.includes(baud) ? LOW_RATES.indexOf(baud) + 1 : BOTHER + HIGH_RATES.indexOf(baud) + 1;
  const flags = [
    CFLAG.CREAD | CFLAG.CLOCAL | CFLAG.HUPCL | rate | ((data_bits - 5) << 4),
    parity === "none" ? 0 : CFLAG.PARENB,
    parity === "odd" ? CFLAG.PARODD : 0,
    stop_bits === 2 ? CFLAG.CSTOPB : 0,
    flow_control === "rtscts" ? CRTSCTS : 0,
  ];
  return flags.reduce((all, flag) => all + flag);
}

/**
 * An open tty on Linux. `serialport` discards input at each change of settings, and clears a break before it sets the
 * modem lines, which fails on a port that has no break. Here each change is one ioctl, and does nothing else.
 */
export class Tty {
  readonly fd: number;
  /** When DTR last rose, as it does at every opening, on the monotonic clock. */
  raisedAt: number;

  static async open(path: string): Promise<Tty> {
    const fd = await promisify(open)(path, constants.O_RDWR | constants.O_NOCTTY | constants.O_NONBLOCK);
    return new Tty(fd, performance.now());
  }

  private constructor(fd: number, raisedAt: number) {
    this.fd = fd;
    this.raisedAt = raisedAt;
  }

  /** Another descriptor, which keeps the port open when this one closes. They share the lock. */
  duplicate(): Tty {
    return new Tty(checked("fcntl", cFunction("int fcntl(int, int, int)")(this.fd, F_DUPFD_CLOEXEC, 0)), this.raisedAt);
  }

  close(): Promise<void> {
    return promisify(close)(this.fd);
  }

  /** Whether the path still leads to this port. A device that is plugged in again is a new file, whatever its name. */
  isAt(path: string): boolean {
    const [mine, named] = [fstatSync(this.fd), ifReachable(() => statSync(path))];
    return mine.ino === named?.ino && mine.dev === named.dev;
  }

  /** The lock that pyserial, picocom and `serialport` take. Throws if another program has it. */
  lock(): void {
    checked("flock", cFunction("int flock(int, int)")(this.fd, LOCK.exclusive | LOCK.noWait));
    this.share();
  }

  /** A tool may have left the port exclusive, which only its last close would undo. */
  share(): void {
    checked("TIOCNXCL", cFunction(IOCTL)(this.fd, REQUESTS.TIOCNXCL, null));
  }

  unlock(): void {
    checked("flock", cFunction("int flock(int, int)")(this.fd, LOCK.release));
  }

  discardBuffers(): void {
    checked("TCFLSH", cFunction("int ioctl(int, unsigned long, long)")(this.fd, REQUESTS.TCFLSH, TCIOFLUSH));
  }

  /** `echoes` is true of a port that no program has set up since it appeared. */
  async mode(): Promise<{ baud: number; echoes: boolean }> {
    const termios = await this.#ioctl("TCGETS2", allocate(TERMIOS.bytes));
    return { baud: termios.readUInt32LE(TERMIOS.ospeed), echoes: (termios.readUInt32LE(TERMIOS.lflag) & ECHO) !== 0 };
  }

  /** Makes the port raw, with these settings. Rejects if its driver takes another rate instead. */
  async configure(settings: SerialSettings): Promise<void> {
    const termios = await this.#ioctl("TCGETS2", allocate(TERMIOS.bytes));
    const softwareFlow = settings.flow_control === "xonxoff" ? IFLAG.IXON | IFLAG.IXOFF : 0;
    termios.writeUInt32LE(IFLAG.IGNPAR | softwareFlow, TERMIOS.iflag);
    termios.writeUInt32LE(0, TERMIOS.oflag);
    termios.writeUInt32LE(controlFlags(settings), TERMIOS.cflag);
    termios.writeUInt32LE(0, TERMIOS.lflag);
    termios.writeUInt8(0, TERMIOS.vtime);
    termios.writeUInt8(1, TERMIOS.vmin);
    for (const speed of [TERMIOS.ispeed, TERMIOS.ospeed]) termios.writeUInt32LE(settings.baud, speed);
    await this.#ioctl("TCSETS2", termios);
    const { baud } = await this.mode();
    if (Math.abs(baud / settings.baud - 1) <= RATE_TOLERANCE) return;
    throw Object.assign(new Error(`its driver gives ${baud} baud for ${settings.baud}`), { code: "EINVAL" });
  }

  /** Undefined if the port has no modem lines, as a pty has none. */
  async lines(): Promise<ModemLines | undefined> {
    try {
      const bits = (await this.#ioctl("TIOCMGET", allocate(4))).readInt32LE();
      const levels = Object.entries(LINE_BITS).map(([line, bit]) => [line, (bits & bit) !== 0]);
      return Object.fromEntries(levels) as ModemLines;
    } catch (error) {
      if (["ENOTTY", "EINVAL"].includes((error as NodeJS.ErrnoException).code ?? "")) return undefined;
      throw error;
    }
  }

  /** Both change in one request, which an ESP32's reset circuit needs. */
  async setLines({ dtr, rts }: { dtr: boolean; rts: boolean }): Promise<void> {
    const bits = await this.#ioctl("TIOCMGET", allocate(4));
    const before = bits.readInt32LE();
    const others = before & ~(LINE_BITS.dtr | LINE_BITS.rts);
    bits.writeInt32LE(others | (dtr ? LINE_BITS.dtr : 0) | (rts ? LINE_BITS.rts : 0));
    await this.#ioctl("TIOCMSET", bits);
  }

  async setBreak(on: boolean): Promise<void> {
    await this.#ioctl(on ? "TIOCSBRK" : "TIOCCBRK", allocate(4));
  }

  /** On another thread, since a USB adapter that does not answer holds the call for seconds. */
  async #ioctl(request: keyof typeof REQUESTS, argument: Buffer): Promise<Buffer> {
    await callAsync(request, IOCTL, this.fd, REQUESTS[request], argument);
    return argument;
  }
}
