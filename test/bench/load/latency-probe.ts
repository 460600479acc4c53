// One connected host that keeps asking. It has a process of its own, so the generator's queue is not in its times.
import { serveSteps, settings } from "../harness/steps.js";
import { Host } from "./host.ts";

const EVERY_MS = 10;

const host = new Host(-1);
await host.enroll(settings.port, settings.token);
await host.connect(settings.port);
await host.enrollDevice(0);
await host.heartbeat();

const devices = [{ device_id: host.deviceIds[0], status: "ready" }];
const samples = { heartbeat: [], "devices/list": [] };
let timer;

/** It keeps its pace without waiting for answers, so a stall counts for as long as it lasts. */
function ask(): void {
  const sent = performance.now();
  for (const [operation, list] of Object.entries(samples)) {
    const answered = host.caller.request(operation, operation === "heartbeat" ? { devices } : {});
    list.push(answered.then(() => performance.now() - sent));
  }
}

serveSteps({
  start() {
    ask();
    timer = setInterval(ask, EVERY_MS);
  },
  async stop() {
    clearInterval(timer);
    return { heartbeats: await Promise.all(samples.heartbeat), reads: await Promise.all(samples["devices/list"]) };
  },
});
