import type { FileOptions } from "../../client/index.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import { stopping } from "../stop-signal.ts";
import { escapeControls, printToStderr, showProgress } from "../terminal.ts";

const MIB = 1024 * 1024;
const BAR_WIDTH = 30;
/** An upload that ends within this time is not worth a word. */
const FIRST_REMARK_MS = 1500;
const UPLOAD_REMARK_MS = 5000;
const PROGRESS_REMARK_MS = 10_000;

function progressBar(name: string, bytes: number, size: number): string {
  const caption = `${Math.floor((100 * bytes) / size)}% of ${Math.round(size / MIB)} MiB ${escapeControls(name).slice(-30)}`;
  const width = Math.max(0, Math.min(BAR_WIDTH, (process.stderr.columns || 80) - caption.length - 4));
  return `[${"=".repeat(Math.round((width * bytes) / size)).padEnd(width, "-")}] ${caption}`;
}

/** Reports transfers: a bar for each large file on a terminal, otherwise a line now and then, and outages. */
export function transferReporter(prefix = ""): Required<Pick<FileOptions, "onProgress" | "onRetry" | "onUploading">> {
  let nextProgressAt: number | undefined;
  let nextReportAt: number | undefined;
  return {
    onUploading({ sent_bytes, total_bytes }) {
      nextReportAt ??= performance.now() + FIRST_REMARK_MS;
      if (performance.now() < nextReportAt) return;
      nextReportAt = performance.now() + UPLOAD_REMARK_MS;
      const [sent, total] = [sent_bytes, total_bytes].map((bytes) => (bytes / MIB).toFixed(1));
      // The log may have left a colour on.
      if (process.stderr.isTTY) process.stderr.write("\x1b[0m");
      printToStderr(
        `muster: ${prefix}The action has ended. Its host is sending the log and files: ${sent} of ${total} MiB.`,
      );
    },
    onProgress({ name, bytes, size }) {
      if (size >= MIB && process.stderr.isTTY) return showProgress(progressBar(name, bytes, size), bytes >= size);
      nextProgressAt ??= performance.now() + SLOW_MS;
      if (bytes >= size || performance.now() < nextProgressAt) return;
      nextProgressAt = performance.now() + PROGRESS_REMARK_MS;
      printToStderr(`muster: ${prefix}Transferring ${escapeControls(name)}: ${Math.floor((100 * bytes) / size)}%.`);
    },
    onRetry(error) {
      if (!stopping.aborted) printToStderr(`muster: ${error.message} Still trying.`);
    },
  };
}
