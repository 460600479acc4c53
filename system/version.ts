import { existsSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import type { Release } from "../schemas/entities/upgrade.ts";

function nearestPackage(path: string): string {
  const folder = dirname(path);
  return folder === path || existsSync(join(folder, "package.json")) ? folder : nearestPackage(folder);
}

/** Holds package.json and dist/, whether this code runs from the source or from a bundle. */
export const packageFolder = nearestPackage(fileURLToPath(import.meta.url));

/** This build. scripts/pack-release.js names it. */
export const release = JSON.parse(readFileSync(join(packageFolder, "dist/release/release.json"), "utf8")) as Release;

export const { version } = release;
