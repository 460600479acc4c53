// `npm test` leaves out the suites that need Debian packages, install Muster or take minutes. Each has a script of its own.
const leftOut =
  process.env.npm_lifecycle_event === "test" ? ["!test/e2e/**", "!test/dashboard/**", "!test/chaos/**"] : [];

export default {
  files: ["test/**/*.test.ts", ...leftOut],
  extensions: { ts: "module" },
  nodeArguments: ["--import=tsx"],
  workerThreads: false,
  timeout: "2m",
};
