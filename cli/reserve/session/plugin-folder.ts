import { join } from "node:path";
import { packageFolder } from "../../../system/version.ts";
import { print } from "../../terminal.ts";

export async function printPluginFolder(): Promise<void> {
  print(join(packageFolder, "integrations/pytest"));
}
