const MIB = 2 ** 20;

export const DEVICES_PER_HOST = 4;

export const fullSizes = {
  /** Peers run beside the last of these. */
  fleets: [100, 5000],
  grownFleet: 15_000,
  heartbeats: 300_000,
  /** Mosquitto listens with a backlog of 100, so more would cost it retransmissions. */
  connectingAtOnce: 100,
  stormAtOnce: 1000,
  requestsAtOnce: 1000,
  workingHosts: 250,
  tasks: 8000,
  agendaJobs: 1000,
  backlog: 100_000,
  latencySamples: 500,
  bulkLogs: { writers: 16, appends: 128, bytes: 64 * 1024 },
  lineLogs: { writers: 200, appends: 50, bytes: 80 },
  fileBytes: 256 * MIB,
  transfers: {
    halfZerosBytes: 64e6,
    rootBytes: 256 * MIB,
    tinyOutputs: 300,
    logBytes: 3e6,
    slow: { roundTripMs: 300, bitsPerSecond: 1e6 },
  },
  spreadHosts: 2000,
  listedBoards: 200,
  commandRuns: 21,
  queuedJobs: { count: 16, seconds: 1 },
  largeHost: { devices: [5, 500], tasks: 200 },
  searched: { hosts: 10_000, finishedTasks: 200_000 },
  processRuns: 5,
  agentTasks: 50,
  requests: 10_000,
  tokens: 10_000,
  busyAgent: { devices: 32, tasks: 640, outputBytes: 48 * MIB, fileBytes: 128 * MIB },
  idleHeartbeats: 4,
  consoles: { echoes: 2000, count: 32, seconds: 15 },
  discovery: { rescans: 50, settleMs: 15_000, idleMs: 10_000, hotPlugs: 3 },
};

export type Sizes = typeof fullSizes;

/** Enough to run every path and every check. The figures mean nothing. */
export const smokeSizes: Sizes = {
  fleets: [20],
  grownFleet: 40,
  heartbeats: 200,
  connectingAtOnce: 8,
  stormAtOnce: 20,
  requestsAtOnce: 16,
  workingHosts: 5,
  tasks: 60,
  agendaJobs: 30,
  backlog: 200,
  latencySamples: 5,
  bulkLogs: { writers: 2, appends: 4, bytes: 64 * 1024 },
  lineLogs: { writers: 4, appends: 5, bytes: 80 },
  fileBytes: 5 * MIB,
  transfers: {
    halfZerosBytes: 1e6,
    rootBytes: 24 * MIB,
    tinyOutputs: 3,
    logBytes: 50_000,
    slow: { roundTripMs: 10, bitsPerSecond: 1e7 },
  },
  spreadHosts: 8,
  listedBoards: 6,
  commandRuns: 1,
  queuedJobs: { count: 5, seconds: 0.1 },
  largeHost: { devices: [1, 3], tasks: 3 },
  searched: { hosts: 20, finishedTasks: 200 },
  processRuns: 1,
  agentTasks: 3,
  requests: 40,
  tokens: 20,
  busyAgent: { devices: 2, tasks: 4, outputBytes: MIB, fileBytes: MIB },
  idleHeartbeats: 1,
  consoles: { echoes: 10, count: 2, seconds: 1 },
  discovery: { rescans: 2, settleMs: 0, idleMs: 200, hotPlugs: 1 },
};
