// `npm test` leaves out the suites that need Debian packages or install Muster. Each has a script of its own.
const leftOut =
  process.env.npm_lifecycle_event === "test" ? ["!test/system/**", "!test/browser/**", "!test/package/**"] : [];

export default {
  files: ["test/**/*.test.ts", ...leftOut],
  extensions: { ts: "module" },
  nodeArguments: ["--import=tsx"],
  workerThreads: false,
  timeout: "2m",
};
