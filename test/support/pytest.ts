import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { MAIN, spawnProgram, tempDir } from "./process.ts";

const PYTHON = "/usr/bin/python3";
/** To try the plugin with another version of pytest, set this to a Python that has it. */
export const PYTEST = [process.env.PYTEST_PYTHON ?? PYTHON, "-m", "pytest", "-p", "no:cacheprovider"];

/** Installs the plugin as a user would. Returns the variables with which pytest finds it, and it finds the command. */
export function installPlugin() {
  const target = tempDir();
  const source = String(execFileSync(process.execPath, [MAIN, "pytest-plugin"])).trim();
  const offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"];
  execFileSync(PYTHON, ["-m", "pip", "install", ...offline, "--target", target, source], { stdio: "pipe" });
  return { PYTHONPATH: target, MUSTER_COMMAND: `'${process.execPath}' '${MAIN}'` };
}

export function folderWith(files: Record<string, string>) {
  const folder = tempDir();
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), content);
  }
  return folder;
}

/** Starts pytest on these tests. `under` is a command that runs it. */
export function startPytest(t, tests: string, args: string[], { env, under = [] }) {
  const cwd = folderWith({ "test_it.py": `import os, re, pytest, pytest_muster\n${tests}` });
  const [program, ...rest] = [...under, ...PYTEST, "-p", "no:labgrid", "--junitxml=junit.xml", ...args];
  const pytest = spawnProgram(program, rest, { env, cwd });
  t.teardown(() => pytest.stop());
  t.teardown(() => t.passed || t.log(pytest.output()));
  /** The exit code, and each test's JUnit entry and outcome by its name. */
  async function ended() {
    const code = await pytest.exited;
    const xml = readFileSync(join(cwd, "junit.xml"), "utf8").split("<testcase ").slice(1);
    const entries = xml.map((entry) => [/ name="(.*?)"/.exec(entry)[1], entry]);
    const outcomes = entries.map(([name, entry]) => [name, /<(failure|error|skipped)/.exec(entry)?.[1] ?? "passed"]);
    return {
      code,
      output: pytest.output(),
      junit: Object.fromEntries(entries),
      outcomes: Object.fromEntries(outcomes),
    };
  }
  return { ...pytest, cwd, ended };
}
