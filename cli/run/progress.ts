import ProgressBar from "progress";
import type { FileOptions } from "../../client/index.ts";
import { inert, remark } from "../terminal.ts";

const MIB = 1024 * 1024;

/** Progress bars for large files, on a terminal alone, and a word when the server is out of reach. */
export function transferFeedback(): Pick<FileOptions, "onProgress" | "onRetry"> {
  let bar: ProgressBar | undefined;
  return {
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
