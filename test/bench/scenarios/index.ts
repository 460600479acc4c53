import { consoles } from "../console.ts";
import { benchDiscovery } from "../discovery.ts";
import type { Scenario } from "../harness/bench.ts";
import { agent } from "./agent.ts";
import { bulk, longCommands } from "./bulk.ts";
import { cli } from "./cli.ts";
import { cluster, spread } from "./cluster.ts";
import { dashboard } from "./dashboard.ts";
import { files } from "./files.ts";
import { groups } from "./groups.ts";
import { devices, enroll, heartbeats, memory, reconnect, scale, storm } from "./hosts.ts";
import { interfaces } from "./interfaces.ts";
import { largeHost } from "./large-host.ts";
import { lists } from "./lists.ts";
import { logs } from "./logs.ts";
import { newImage } from "./new-image.ts";
import { latency, queue, tasks } from "./tasks.ts";
import { images, slowLinks } from "./transfers.ts";
import { work } from "./work.ts";

/** In the order that they run. A group shares its servers, so `scale`, `queue` and `bulk`, which grow them, come last. */
export const scenarioGroups: Record<string, Scenario>[] = [
  // First, since a generator that has grown takes longer to start any process, which would flatter the ratios.
  { cli },
  { enroll, devices, heartbeats, reconnect, memory, storm, scale },
  { tasks, latency, logs, queue },
  { lists, dashboard, groups, bulk },
  { "long-commands": longCommands },
  { interfaces, cluster, spread },
  { consoles },
  {
    files,
    "new-image": newImage,
    images,
    "slow-links": slowLinks,
    agent,
    work,
    "large-host": largeHost,
    discovery: ({ sizes, report }) => benchDiscovery(report, sizes.discovery),
  },
];
