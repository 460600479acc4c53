#!/usr/bin/env node
import { replaceStandardStreams } from "./standard-streams.ts";

// Merely importing some libraries opens Node's own streams, so nothing else is imported before this.
replaceStandardStreams();
await import("./program.ts");
