import { consoles } from "../console.ts";
import { benchDiscovery } from "../discovery.ts";
import type { Scenario } from "../harness/bench.ts";
import { agent } from "./agent.ts";
import { cli } from "./cli.ts";
import { files } from "./files.ts";
import { devices, enroll, heartbeats, memory, reconnect, scale, storm } from "./hosts.ts";
import { lists } from "./lists.ts";
import { logs } from "./logs.ts";
import { latency, queue, tasks } from "./tasks.ts";

/** In the order that they run. A group shares its servers, so `scale` and `queue`, which grow them, come last. */
export const scenarioGroups: Record<string, Scenario>[] = [
  { enroll, devices, heartbeats, reconnect, memory, storm, scale },
  { tasks, latency, logs, queue },
  { lists },
  { consoles },
  { files, cli, agent, discovery: ({ sizes, report }) => benchDiscovery(report, sizes.discovery) },
];
