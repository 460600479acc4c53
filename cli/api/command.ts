import { Argument, type Command } from "commander";
import { version } from "../../system/version.ts";
import { printJson } from "../terminal.ts";

export function addApiCommand(program: Command): void {
  program
    .command("api")
    .description("Print the description of the HTTP interface (openapi) or the MQTT interface (asyncapi).")
    .addArgument(new Argument("<format>").choices(["openapi", "asyncapi"]))
    .action(async (format: string) => {
      if (format === "openapi") printJson((await import("../../schemas/api-docs/openapi.ts")).openApiDocument(version));
      else printJson((await import("../../schemas/api-docs/asyncapi.ts")).asyncApiDocument(version));
    });
}
