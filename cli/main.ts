#!/usr/bin/env node
// scripts/bundle-command.js makes dist/cli/main.js of this file, and dist/command/ of program.ts.
import { join } from "node:path";
import { CachingLoader } from "./code-cache.ts";
import { replaceStandardStreams } from "./standard-streams.ts";

/** Of dist/command/. The build fills it in. */
declare const BUNDLE_HASH: string;

// Merely importing some libraries opens Node's own streams, so nothing else is loaded before this.
replaceStandardStreams();

// Commands run different code, so each has a cache of its own.
const command = /^[a-z]{1,20}$/.exec(process.argv[2] ?? "")?.[0] ?? "other";
const loader = new CachingLoader(join(__dirname, "../command"), `${command}-${BUNDLE_HASH}`);
const { main } = loader.require("./program.cjs") as typeof import("./program.ts");
void main(loader);
