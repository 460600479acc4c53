import { rmSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { MAIN, runMuster, spawnMuster } from "../support/process.ts";
import { BOARD, newLab, sh } from "../support/real-host.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);
const env = { MUSTER_PROFILE: server.profilePath };
const muster = (...args) => runMuster(args, { env });
const BEFORE = { before: sh("[ ! -e ~/broken ]") };

test("a command gets a device for each role, on two hosts, and ends if one is lost", async (t) => {
  const config = (name) => ({ devices: [{ ...BOARD, name, labels: { radio: "y" } }], hooks: [BEFORE] });
  const [left, right] = await Promise.all(["left", "right"].map((name) => newLab(t, server, { config: config(name) })));
  const reserve = ["reserve", "--as", "tx:radio=y", "--as", "rx:right", "--"];
  const script = `muster() { '${process.execPath}' '${MAIN}' "$@"; }
    echo $MUSTER_TX_DEVICE_ID $MUSTER_RX_DEVICE_ID $MUSTER_RX_SERIAL_URL
    muster run exec --as rx -- printenv MUSTER_DEVICE_ID
    muster console --as tx --until ready < /dev/null | head -1
    muster run power-cycle; exit 9`;
  const { code, stdout, stderr } = await muster(...reserve, ...sh(script));
  t.is(code, 9, stderr);
  t.regex(stdout, new RegExp(`^${left.deviceId} ${right.deviceId} rfc2217://\\S+\n${right.deviceId}\n.* board left`));
  t.regex(stderr, /tx is left .*rx is right .*Give --as with one of: tx, rx/s);
  t.like(await left.ended({ task_id: /t_\w+/.exec(stderr)[0] }), { state: "failed", cause: "action" });

  const pair = await server.admin.reserve({ roles: { a: { selector: "radio" }, b: { device_id: left.deviceId } } });
  const serial = await pair.role("a").console();
  t.truthy(await serial.expect("board right"));
  t.throws(() => pair.role("c"), { message: /It has: a, b/ });
  await pair.release();
  t.true(serial.destroyed);

  left.touch("broken");
  const refused = await muster(...reserve, "echo", "ran");
  t.like(refused, { code: 125, stdout: "" });
  t.regex(refused.stderr, /lost tx.* of left .*The before hook failed/);
  rmSync(join(left.home, "broken"));

  const holding = spawnMuster([...reserve, "sleep", "600"], { env });
  await holding.waitFor("rx is right");
  await right.agent.stop();
  t.is(await holding.exited, 125);
  t.regex(holding.output(), /lost rx, so all its roles ended.* of right /);
});

test("mistakes in --as are named before anything is reserved", async (t) => {
  const mistakes = [
    [["--as", "board=nrf"], /as in --as tx:board=nrf/],
    [["--as", "tx:a=b", "--as", "tx:a=b"], /tx is given twice/],
    [["board=nrf", "--as", "tx:a=b"], /Remove or move board=nrf/],
  ];
  for (const [args, message] of mistakes) t.regex((await muster("reserve", ...args)).stderr, message);
});
