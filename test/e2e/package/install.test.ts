import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { delimiter, join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import ava, { type ExecutionContext } from "ava";
import { tempDir } from "../../support/process.ts";

const test = ava.serial;
const checkout = join(import.meta.dirname, "../../..");

// Nothing may be borrowed from the checkout, such as the compiler that `npm run` puts on PATH.
const PATH = (process.env.PATH ?? "")
  .split(delimiter)
  .filter((folder) => !folder.startsWith(join(checkout, "node_modules")))
  .join(delimiter);

async function run(cwd: string, [program = "", ...args]: string[], env = {}) {
  return (await promisify(execFile)(program, args, { cwd, env: { ...process.env, PATH, ...env } })).stdout;
}

/** A new repository that holds the work tree's files, with nothing installed or built. */
async function freshClone() {
  const clone = tempDir();
  const files = await run(checkout, ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
  for (const file of files.split("\0")) {
    if (file && fs.existsSync(join(checkout, file))) fs.cpSync(join(checkout, file), join(clone, file));
  }
  await run(clone, ["git", "init"]);
  await run(clone, ["git", "add", "."]);
  const identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"];
  await run(clone, ["git", ...identity, "commit", "--message", "Snapshot"]);
  return clone;
}

/** Runs a command that ends in `muster up` until its host is online, then stops it. Returns what it printed. */
async function bringUp(t: ExecutionContext, cwd: string, [program = "", ...args]: string[]) {
  const home = tempDir();
  const dataDir = join(home, "data");
  const child = spawn(program, [...args, "--data-dir", dataDir, "--port", "0", "--http-port", "0"], {
    cwd,
    env: { ...process.env, PATH, XDG_CONFIG_HOME: home, XDG_DATA_HOME: home },
  });
  t.teardown(() => void child.kill());
  let output = "";
  for (const stream of [child.stdout, child.stderr]) {
    stream.on("data", (text) => {
      output += text;
      if (!child.killed && /ready.*is online/s.test(output)) child.kill("SIGTERM");
    });
  }
  const [code] = await once(child, "close");
  t.regex(output, /ready.*is online/s);
  t.is(code, 0, output);
  return output;
}

test("on a fresh clone, npm start installs, builds and runs, and a signal to npm stops it", async (t) => {
  const clone = await freshClone();
  const first = await bringUp(t, clone, ["npm", "start", "--"]);
  t.regex(first, /Installing dependencies/);
  t.notRegex(first, /npm warn/);
  t.is(await run(clone, ["git", "status", "--porcelain"]), "");

  const builtAt = () => fs.statSync(join(clone, "dist/cli/main.js")).mtimeMs;
  const firstBuild = builtAt();
  t.notRegex(await bringUp(t, clone, ["npm", "start", "--"]), /Installing dependencies/);
  t.is(builtAt(), firstBuild);

  const outputs = () => fs.readdirSync(join(clone, "dist/client")).filter((name) => name.startsWith("extra."));
  fs.writeFileSync(join(clone, "client/extra.ts"), "export const extra = 1;\n");
  await run(clone, ["npm", "run", "build"]);
  t.deepEqual(outputs(), ["extra.d.ts", "extra.js"]);
  fs.rmSync(join(clone, "client/extra.ts"));
  await run(clone, ["npm", "run", "build"]);
  t.deepEqual(outputs(), []);
});

test("installed from npm pack, muster up runs and the library imports", async (t) => {
  const project = tempDir();
  const packed = await run(await freshClone(), ["npm", "pack", "--silent", "--pack-destination", project]);
  fs.writeFileSync(join(project, "package.json"), "{}");
  await run(project, ["npm", "install", "--no-audit", `./${packed.trim()}`]);

  await bringUp(t, project, [join(project, "node_modules/.bin/muster"), "up", "--simulated"]);
  const program = 'import { connect } from "muster"; console.log(typeof connect);';
  t.is(await run(project, [process.execPath, "--input-type=module", "--eval", program]), "function\n");
  t.true(fs.existsSync(join(project, "node_modules/muster/dist/client/index.d.ts")));

  // Types apart, every package in it has the version of this repository's lock file.
  const versionsIn = (folder: string): string[] =>
    Object.entries(JSON.parse(fs.readFileSync(join(folder, "package-lock.json"), "utf8")).packages).map(
      ([path, { version }]) => `${path.split("node_modules/").at(-1)} ${version}`,
    );
  const locked = versionsIn(checkout);
  t.deepEqual(
    versionsIn(project).filter((each) => !locked.includes(each) && !/^( |muster |@types\/)/.test(each)),
    [],
  );
});

test("installed globally from a git URL, muster up runs", async (t) => {
  const [prefix, clone] = [tempDir(), await freshClone()];
  // Given the URL itself, `npm install --global` trips over its own temporary clone.
  const url = `git+${pathToFileURL(clone)}`;
  const line = `(cd "$(mktemp -d)" && npm pack --quiet ${url} && npm install --global --ignore-scripts ./muster-*.tgz)`;
  await run(prefix, ["sh", "-c", line], { npm_config_prefix: prefix, NPM_CONFIG_PREFIX: prefix, TMPDIR: tempDir() });
  fs.rmSync(clone, { recursive: true });

  await bringUp(t, prefix, [join(prefix, "bin/muster"), "up", "--simulated"]);
});
