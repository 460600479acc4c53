import { once } from "node:events";
import { WebSocket } from "ws";

/** Makes a Node process open its inspector on a free port of loopback. */
export const INSPECTED = { NODE_OPTIONS: "--inspect=127.0.0.1:0" };

/** The process's heap, with its buffers, and its resident size, in MiB, just after a full collection. */
export async function memoryOf(program) {
  const [url] = await program.waitFor(/ws:\/\/127\.0\.0\.1:\d+\/[\w-]+/);
  const inspector = new WebSocket(url);
  await once(inspector, "open");
  async function call(method: string, params = {}) {
    inspector.send(JSON.stringify({ id: 1, method, params }));
    return JSON.parse((await once(inspector, "message"))[0]).result;
  }
  await call("HeapProfiler.collectGarbage");
  const { result } = await call("Runtime.evaluate", { expression: "process.memoryUsage()", returnByValue: true });
  inspector.close();
  const { heapUsed, external, rss } = result.value;
  return { heap: (heapUsed + external) / 2 ** 20, rss: rss / 2 ** 20 };
}

/** The median of the slopes between all pairs of points, which a few odd samples cannot move. */
export function slopeOf(points: [x: number, y: number][]) {
  const slopes = points.flatMap(([x, y], index) => points.slice(index + 1).map(([x2, y2]) => (y2 - y) / (x2 - x)));
  return slopes.sort((a, b) => a - b)[slopes.length >> 1];
}
