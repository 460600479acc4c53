// Loaded into a Node server, with --expose-gc, so that its memory can be read without its garbage.
process.on("SIGUSR2", () => {
  globalThis.gc();
  globalThis.gc();
  console.log("Collected garbage.");
});
