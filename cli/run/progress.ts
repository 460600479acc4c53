import ProgressBar from "progress";
import type { FileOptions } from "../../client/index.ts";
import { inert, remark } from "../terminal.ts";

const MIB = 1024 * 1024;
const UPLOAD_REMARK_MS = 5000;

/** Progress bars for large files on a terminal, a line now and then on a host's uploads, and a word on outages. */
export function transferFeedback(prefix = ""): Required<Pick<FileOptions, "onProgress" | "onRetry" | "onUploading">> {
  let bar: ProgressBar | undefined;
  let uploadToldAt = -Infinity;
  return {
    onUploading({ sent_bytes, total_bytes }) {
      if (performance.now() - uploadToldAt < UPLOAD_REMARK_MS) return;
      uploadToldAt = performance.now();
      const [sent, total] = [sent_bytes, total_bytes].map((bytes) => (bytes / MIB).toFixed(1));
      remark(`muster: ${prefix}The action has ended. Its host is sending the log and files: ${sent} of ${total} MiB.`);
    },
    onProgress({ name, bytes, size }) {
      if (size < MIB || !process.stderr.isTTY) return;
      if (!bar || bar.complete) bar = new ProgressBar("[:bar] :percent of :mib MiB :name", { total: size, width: 30 });
      bar.tick(bytes - bar.curr, { name: inert(name).slice(-30), mib: Math.round(size / MIB) });
    },
    onRetry(error) {
      if (bar && !bar.complete) bar.terminate();
      bar = undefined;
      remark(`muster: ${error.message} Still trying.`);
    },
  };
}
