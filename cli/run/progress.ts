import type { FileOptions } from "../../client/index.ts";
import { inert, remark } from "../terminal.ts";

const MIB = 1024 * 1024;
const BAR_WIDTH = 30;
const UPLOAD_REMARK_MS = 5000;

function progressBar(name: string, bytes: number, size: number): string {
  const caption = `${Math.floor((100 * bytes) / size)}% of ${Math.round(size / MIB)} MiB ${inert(name).slice(-30)}`;
  const width = Math.max(0, Math.min(BAR_WIDTH, (process.stderr.columns || 80) - caption.length - 4));
  return `[${"=".repeat(Math.round((width * bytes) / size)).padEnd(width, "-")}] ${caption}`;
}

/** Reports transfers: a bar for each large file on a terminal, a periodic line while a host uploads, and outages. */
export function transferReporter(prefix = ""): Required<Pick<FileOptions, "onProgress" | "onRetry" | "onUploading">> {
  /** The unfinished bar that is on the screen, if any. */
  let shownBar = "";
  let uploadReportedAt = -Infinity;
  return {
    onUploading({ sent_bytes, total_bytes }) {
      if (performance.now() - uploadReportedAt < UPLOAD_REMARK_MS) return;
      uploadReportedAt = performance.now();
      const [sent, total] = [sent_bytes, total_bytes].map((bytes) => (bytes / MIB).toFixed(1));
      remark(`muster: ${prefix}The action has ended. Its host is sending the log and files: ${sent} of ${total} MiB.`);
    },
    onProgress({ name, bytes, size }) {
      if (size < MIB || !process.stderr.isTTY) return;
      const bar = progressBar(name, bytes, size);
      if (bar !== shownBar) process.stderr.write(`\r${bar}\x1b[K${bytes < size ? "" : "\n"}`);
      shownBar = bytes < size ? bar : "";
    },
    onRetry(error) {
      if (shownBar) process.stderr.write("\n");
      shownBar = "";
      remark(`muster: ${error.message} Still trying.`);
    },
  };
}
