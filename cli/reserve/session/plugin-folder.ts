import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { print } from "../../terminal.ts";

export async function printPluginFolder(): Promise<void> {
  print(join(dirname(createRequire(import.meta.url).resolve("muster/package.json")), "integrations/pytest"));
}
