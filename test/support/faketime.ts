import { execFileSync } from "node:child_process";

// Needs Debian's libfaketime. The variant for threaded programs is the one that suits Node.
const library = execFileSync("dpkg", ["--listfiles", "libfaketime"], { encoding: "utf8" })
  .split("\n")
  .find((path) => path.endsWith("/libfaketimeMT.so.1")) as string;

/** Lets libfaketime's variables set a program's wall clock. Its monotonic clock is left alone. */
export const FAKE_TIME = { LD_PRELOAD: library, FAKETIME_DONT_FAKE_MONOTONIC: "1", TZ: "UTC" };
