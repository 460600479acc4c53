import test from "ava";
import { formatProfile, loadProfile } from "../../client/profile.ts";

const whole = {
  urls: ["mqtts://lab:8883", "wss://lab/mqtt"],
  ca: "BEGIN CERTIFICATE",
  key_id: "k_1",
  secret: "hunter2",
};

test("a profile is read without fields that it does not need", async (t) => {
  t.deepEqual(await loadProfile(formatProfile(whole)), whole);
  t.deepEqual(await loadProfile(JSON.stringify({ ...whole, note: "mine" })), whole);
});

test("a faulty field of a profile is named, and no value is quoted", async (t) => {
  const faults = {
    urls: [undefined, [], "mqtts://lab", ["mqtt://hunter2"], ["wss://lab", 7], ["hunter2"]],
    ca: [undefined, "hunter2"],
    key_id: [undefined, 7, "hunter2/#"],
    secret: [undefined, "", ["hunter2"]],
  };
  for (const [field, values] of Object.entries(faults)) {
    for (const value of values) {
      const { message } = await t.throwsAsync(loadProfile(JSON.stringify({ ...whole, [field]: value })));
      t.true(message.includes(`is not valid (${field}: `), message);
      t.false(message.includes("hunter2"));
    }
  }
});
