// Loaded into a server that has --expose-gc. On SIGUSR2 it prints the heap that is in use.
let probes = 0;
process.on("SIGUSR2", () => {
  globalThis.gc();
  globalThis.gc();
  console.error(`heap probe ${++probes}: ${process.memoryUsage().heapUsed};`);
});
