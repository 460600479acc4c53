import { type ReportedDevice, reportScan } from "../../agent/discovery/scan-report.ts";
import { escapeControls, escapeControlsInLines, print, printJson } from "../terminal.ts";
import type { AgentFlags } from "./flags.ts";

function printDevice({ name, status, device_id, identity, why, ports, labels, fault }: ReportedDevice): void {
  const rows = {
    id: device_id,
    identity: `by ${identity}. ${why}`,
    ports: ports.map((port) => `${port.name} at ${port.path ?? "the simulator"}`).join(", "),
    labels: Object.entries(labels)
      .map((label) => label.join("="))
      .join(", "),
    fault,
  };
  print(escapeControls(`${name} (${status})`));
  for (const [title, text] of Object.entries(rows)) if (text) print(escapeControls(`  ${title.padEnd(9)} ${text}`));
  print();
}

export async function scan({
  stateDir,
  config,
  json,
}: Pick<AgentFlags, "stateDir" | "config"> & { json?: boolean }): Promise<void> {
  const report = await reportScan(stateDir, config);
  if (json) return printJson(report);
  for (const device of report.devices) printDevice(device);
  if (report.devices.length === 0)
    print("No device to enroll is attached. Plug in a board, or declare one in the config.");
  if (report.ignored.length > 0) {
    print("Not enrolled (an `include` entry in the config adds one):");
    for (const { vendor, product, product_name, usb_port, why } of report.ignored) {
      print(escapeControls(`  ${vendor}:${product} ${product_name ?? "(no name)"} in ${usb_port}: ${why}`));
    }
    print();
  }
  if (report.snippet) {
    print("# To name and label these devices, paste this into the config. Their ids stay the same.");
    print(escapeControlsInLines(report.snippet.trimEnd()));
  }
}
