// `npm run test:system` installs the validators, but for Debian's python3-jsonschema.
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import test from "ava";
import { operations } from "../../../schemas/operations/index.ts";
import { finished, runMuster, spawnProgram, tempDir } from "../../support/process.ts";
import { hostWithDevice } from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const validators = createRequire(new URL("validators/", import.meta.url));
const { Validator } = await import(validators.resolve("@seriousme/openapi-schema-validator"));
const { Parser } = validators("@asyncapi/parser");
const { Ajv2020 } = validators("ajv/dist/2020");

const server = await sharedServer(test);
const served = async (name) => (await fetch(`http://127.0.0.1:${server.httpPort}/${name}.json`)).json();

test("the OpenAPI document is valid, and has every controller's operation", async (t) => {
  const document = await served("openapi");
  t.deepEqual(await new Validator().validate(document), { valid: true });
  for (const name of Object.keys(operations.controller)) t.truthy(document.paths[`/v1/${name}`].post, name);
  document.paths["/healthz"].get.responses = "none";
  t.false((await new Validator().validate(document)).valid);
});

test("the AsyncAPI document is valid, and has every operation of every scope", async (t) => {
  const document = await served("asyncapi");
  const faultsIn = async () =>
    (await new Parser().validate(JSON.stringify(document)))
      .filter(({ severity }) => severity <= 1)
      .map(({ message }) => message);
  t.deepEqual(await faultsIn(), []);
  const received = Object.values(document.operations).filter(({ action }) => action === "receive");
  t.is(received.length, Object.values(operations).flatMap(Object.keys).length);
  document.operations.hostHeartbeat.action = "shout";
  t.notDeepEqual(await faultsIn(), []);
});

test("muster api prints what the server serves", async (t) => {
  for (const name of ["openapi", "asyncapi"]) {
    t.deepEqual(JSON.parse((await runMuster(["api", name])).stdout), await served(name));
  }
});

test("real requests and results fit the OpenAPI document's schemas", async (t) => {
  const { paths, components } = await served("openapi");
  const ajv = new Ajv2020({ strict: false, validateFormats: false });
  const fits = ({ content }, value) => ajv.validate({ ...content["application/json"].schema, components }, value);
  const host = await hostWithDevice(server);
  t.teardown(host.link.end);
  const calls = [
    ["tokens/create", { labels: { site: "oslo" } }],
    ["keys/create", { name: "ci", role: "runner", pools: ["ci"] }],
    ["tasks/submit", { action: "flash", selector: "", params: { a: [1] } }],
    ["fleet/inspect", { reference: host.host_id }],
    ...["hosts", "devices", "tasks", "tokens", "keys", "audit"].map((kind) => [`${kind}/list`, {}]),
    ...["fleet/status", "fleet/machines", "server/info"].map((name) => [name, {}]),
  ];
  for (const [name, fields] of calls) {
    const { requestBody, responses } = paths[`/v1/${name}`].post;
    t.true(fits(requestBody, fields), `${name}: ${ajv.errorsText()}`);
    t.true(fits(responses[200], await server.admin.request(name, fields)), `${name}: ${ajv.errorsText()}`);
    t.false(fits(responses[200], {}), name);
  }
});

test("Python's jsonschema compiles every pattern, and refuses the requests that the server refuses", async (t) => {
  const document = await served("openapi");
  const [device_id, selector, for_ms] = ["d_1", "board=imx", 60_000];
  const requests = [
    ...[
      {},
      { selector },
      { for_ms },
      { selector, for_ms },
      { selector, device_id, for_ms },
      { roles: {}, for_ms },
      { roles: { tx: {} }, for_ms },
      { roles: { tx: { selector } }, same_host: true, for_ms },
      ...["Ærø 🔌", "a\u001b", "a\u009b"].map((site) => ({ device_id, for_ms, labels: { site } })),
    ].map((fields) => ["reservations/create", fields]),
    ...[{}, { selector }, { selector, device_id }, { reservation: "t_1" }].map((target) => [
      "tasks/submit",
      { action: "flash", ...target },
    ]),
    ...Object.keys(operations.controller).map((name) => [name, {}]),
  ];
  const patterns = [];
  JSON.stringify([document, await served("asyncapi")], (key, value) => {
    if (key === "pattern" && typeof value === "string") patterns.push(value);
    return value;
  });
  t.true(patterns.length > 100);
  const input = join(tempDir(), "input.json");
  writeFileSync(input, JSON.stringify({ document, patterns, requests }));
  const script = `
import json, re, sys, jsonschema
given = json.load(open(sys.argv[1], encoding="utf8"))
for pattern in given["patterns"]: re.compile(pattern)
def fits(name, fields):
    schema = given["document"]["paths"]["/v1/" + name]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator({**schema, "components": given["document"]["components"]}).is_valid(fields)
print(json.dumps([[name, fields, fits(name, fields)] for name, fields in given["requests"]]))`;
  const { code, stdout, stderr } = await finished(spawnProgram("/usr/bin/python3", ["-c", script, input]));
  t.is(code, 0, stderr);
  t.deepEqual(
    JSON.parse(stdout),
    requests.map(([name, fields]) => [name, fields, operations.controller[name].request.safeParse(fields).success]),
  );
});
