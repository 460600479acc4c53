import { availableParallelism } from "node:os";
import { bundle } from "./test/support/bundle.js";

const ALL = "test/**/*.test.ts";
/** These need Debian packages, install Muster or take minutes. Each has a script of its own. */
const OTHER_SUITES = [
  "!test/e2e/**",
  "!test/dashboard/**",
  "!test/chaos/**",
  "!test/bench/**",
  "!test/platforms/**",
  "!test/**/*.slow.test.ts",
];

const named = process.argv
  .slice(2)
  .flatMap((word) => /^(?:\.\/)?(test\/[^:]*?)\/?(?::[\d,-]+)?$/.exec(word)?.[1] ?? []);
const wanted = named.map((path) => (path.endsWith(".ts") ? path : `${path}/**/*.test.ts`));

export default async () => ({
  files: [ALL, ...(named.length > 0 ? [] : OTHER_SUITES)],
  workerThreads: false,
  timeout: "3m",
  extensions: { ts: "commonjs" },
  require: ["./test/support/load-bundled.cjs"],
  environmentVariables: { MUSTER_TEST_BUNDLE: await bundle(named.length > 0 ? wanted : [ALL]) },
  // A file of these suites spends about half of its time waiting for timers and disks.
  ...(/^test(:(slow|cluster|link))?$/.test(process.env.npm_lifecycle_event ?? "") && {
    concurrency: 2 * availableParallelism(),
  }),
});
