// Needs python3, openocd, openssh-client and openssh-server.
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { buildCommand } from "../../../agent/actions/build-command.ts";
import { checkInputs } from "../../../agent/actions/check-inputs.ts";
import { loadConfig } from "../../../agent/config/load.ts";
import { tempDir } from "../../support/process.ts";
import { fileWith } from "../../support/real-host.ts";

const P = "{params.p}";
const ANYTHING = "[ -~]+";

/** Runs the command as the agent would build it. `ran` says whether the value got to make a file. */
async function perform(run, p, pattern = undefined) {
  const config = { actions: [{ name: "a", run, params: { p: { type: "text", pattern } } }] };
  const [action] = (await loadConfig(fileWith(JSON.stringify(config)))).actions;
  const params = checkInputs({ action: "a", params: { p }, files: {} }, action);
  const cwd = tempDir();
  const { argv, env } = buildCommand(action, { facts: new Map(), params, outDir: cwd, configDir: cwd });
  const { stdout, stderr } = spawnSync(argv[0], argv.slice(1), { cwd, env, encoding: "utf8" });
  return { output: stdout + stderr, ran: existsSync(join(cwd, "made")) };
}

/** For each tool: a value in its script, a value that breaks out of that, and a script that reads the variable. */
const scripts = {
  python3: [
    ["python3", "-c", `print('${P}')`],
    "'+str(open('made','w'))+'",
    ["python3", "-c", "import os; print(os.environ['MUSTER_PARAM_P'])"],
  ],
  "sh behind env and timeout": [
    ["env", "timeout", "60", "sh", "-c", "--", `echo ${P}`],
    "a; touch made",
    ["env", "timeout", "60", "sh", "-c", 'echo "$MUSTER_PARAM_P"'],
  ],
  OpenOCD: [
    ["openocd", "-c", `echo ${P}`, "-c", "shutdown"],
    "[exec touch made]",
    ["openocd", "-c", "echo $::env(MUSTER_PARAM_P)", "-c", "shutdown"],
  ],
  perl: [["perl", "-e", `print ${P}`], "qx:touch made:", ["perl", "-e", "print $ENV{ MUSTER_PARAM_P }"]],
  awk: [
    ["awk", `BEGIN { print "${P}" }`],
    'a" system("touch made") "',
    ["awk", 'BEGIN { print ENVIRON["MUSTER_PARAM_P"] }'],
  ],
  node: [
    [process.execPath, "-p", `'${P}'`],
    "'+fs.writeFileSync('made','')+'",
    [process.execPath, "-p", "process.env.MUSTER_PARAM_P"],
  ],
};

for (const [tool, [inScript, value, byVariable]] of Object.entries(scripts)) {
  test(`${tool} would run a value as code, so it gets free text only by its variable`, async (t) => {
    t.true((await perform(inScript, value, ANYTHING)).ran);
    await t.throwsAsync(perform(inScript, value), { message: /could run as code/ });
    const { ran, output } = await perform(byVariable, value);
    t.false(ran);
    t.true(output.includes(value), output);
  });
}

/** An ssh command whose server runs on its own pipes, with keys of its own. */
function ownSsh(folder) {
  const [hostKey, userKey, config] = ["host", "user", "sshd_config"].map((name) => join(folder, name));
  for (const key of [hostKey, userKey]) execFileSync("ssh-keygen", ["-q", "-t", "ed25519", "-N", "", "-f", key]);
  writeFileSync(config, `HostKey ${hostKey}\nAuthorizedKeysFile ${userKey}.pub\nStrictModes no\nPermitUserRC no\n`);
  // As root, sshd needs the folder that its service would make.
  if (process.getuid() === 0) mkdirSync("/run/sshd", { recursive: true });
  const options = [
    `ProxyCommand=/usr/sbin/sshd -i -f ${config}`,
    `UserKnownHostsFile=${join(folder, "known")}`,
    "StrictHostKeyChecking=accept-new",
    "BatchMode=yes",
    "LogLevel=error",
  ];
  return ["ssh", "-F", "none", "-i", userKey, ...options.flatMap((option) => ["-o", option]), "lab"];
}

// `adb shell` joins its arguments in the same way.
test("ssh hands even a separate argument to a shell, where one word stays text", async (t) => {
  const ssh = ownSsh(tempDir());
  const echo = [...ssh, "echo", P];
  t.regex((await perform(echo, "$((6*7))", ANYTHING)).output, /^42$/m);
  await t.throwsAsync(perform(echo, "$((6*7))"), { message: /may hold only letters/ });
  t.regex((await perform(echo, "a.py::b+c@d")).output, /^a\.py::b\+c@d$/m);
  await t.throwsAsync(perform([...ssh, P], "true"), { message: /ssh runs it/ });
});
