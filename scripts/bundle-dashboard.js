// Bundles the dashboard's browser code, styles and font into the folder that the server serves.
import { copyFileSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { build } from "esbuild";

const SOURCE = "dashboard";
const OUTPUT = "dist/dashboard";

rmSync(OUTPUT, { recursive: true, force: true });
const { metafile } = await build({
  entryPoints: [join(SOURCE, "main.tsx"), join(SOURCE, "styles/index.css"), join(SOURCE, "icon.svg")],
  outdir: join(OUTPUT, "assets"),
  entryNames: "[name]-[hash]",
  bundle: true,
  splitting: true,
  minify: true,
  format: "esm",
  target: "es2023",
  loader: { ".woff2": "file", ".svg": "copy" },
  metafile: true,
  logLevel: "warning",
});

// The page names each entry by its source, and gets the name that carries the hash.
let page = readFileSync(join(SOURCE, "index.html"), "utf8");
for (const [output, { entryPoint, inputs }] of Object.entries(metafile.outputs)) {
  const source = entryPoint ?? Object.keys(inputs)[0] ?? "";
  page = page.replace(`"${source.replace(SOURCE, ".")}"`, `"/assets/${basename(output)}"`);
}
writeFileSync(join(OUTPUT, "index.html"), page);
copyFileSync("node_modules/@fontsource-variable/inter/LICENSE", join(OUTPUT, "assets/inter-license.txt"));
