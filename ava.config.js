import { availableParallelism } from "node:os";
import { bundle } from "./test/support/bundle.js";

const script = process.env.npm_lifecycle_event;
const namesFiles = process.argv.slice(2).some((word) => word.includes("test/"));

/** These need Debian packages, install Muster or take minutes. Each has a script of its own. */
const OTHER_SUITES = [
  "!test/e2e/**",
  "!test/dashboard/**",
  "!test/chaos/**",
  "!test/bench/**",
  "!test/**/*.slow.test.ts",
];

const common = { files: ["test/**/*.test.ts"], workerThreads: false, timeout: "3m" };

const unbundled = () => ({ ...common, extensions: { ts: "module" }, nodeArguments: ["--import=tsx"] });

const bundled = async () => ({
  ...common,
  files: [...common.files, ...(namesFiles ? [] : OTHER_SUITES)],
  extensions: { ts: "commonjs" },
  require: ["./test/support/load-bundled.cjs"],
  environmentVariables: { MUSTER_TEST_BUNDLE: await bundle() },
  // A file spends about half of its time waiting for timers and disks.
  concurrency: 2 * availableParallelism(),
});

export default ["test", "test:slow", "test:cluster", "test:link"].includes(script) ? bundled : unbundled;
