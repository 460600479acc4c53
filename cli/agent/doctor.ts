import { checkHost } from "../../agent/doctor.ts";
import { FAILURE_EXIT_CODE } from "../exit-codes.ts";
import { escapeControlsInLines, print, printJson, printToStderr, waitingFor } from "../terminal.ts";
import type { DoctorFlags } from "./flags.ts";
import { adoptServiceProxy, PROXY_PATH } from "./service-proxy.ts";

export async function doctor({ stateDir, join, config, json }: DoctorFlags): Promise<void> {
  if (await adoptServiceProxy()) printToStderr(`Using the service's proxy settings, from ${PROXY_PATH}.`);
  const findings = await waitingFor(
    "the checks, which try each of the servers' addresses",
    checkHost({ stateDir, join, configFile: config }),
  );
  if (findings.some(({ ok }) => !ok)) process.exitCode = FAILURE_EXIT_CODE;
  if (json) return printJson(findings);
  for (const { check, ok, message, hop } of findings) {
    const where = hop ? `The failing hop: ${hop}. ` : "";
    print(`${ok ? "ok  " : "FAIL"}  ${check.padEnd(8)}  ${where}${escapeControlsInLines(message)}`);
  }
}
