// Bundles the `muster` command with its dependencies. Node spends most of a start on finding and compiling separate
// modules, and a bundle also fixes the versions that an installed command runs.
import { createHash } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, relative, resolve } from "node:path";
import { build, transform } from "esbuild";

/** These load native code from beside their own files, so they stay in node_modules. */
const NATIVE = ["@serialport/bindings-cpp", "koffi", "usb"];
/** Optional packages that libraries try to load, and do without. */
const UNUSED = [
  "@aws-sdk/credential-providers",
  "@mongodb-js/zstd",
  "bufferutil",
  "gcp-metadata",
  "kerberos",
  "mongodb-client-encryption",
  "snappy",
  "utf-8-validate",
];
const COMMON = ["cli/program.ts", "cli/remote/requests.ts", "cli/remote/targets.ts"];
const OUTPUT = "dist/command";

/** `import { z }` would bring in the messages of every language. */
const englishZod = {
  name: "english-zod",
  setup({ onLoad }) {
    onLoad({ filter: /zod.v4.locales.index\.js$/ }, () => ({ contents: 'export { default as en } from "./en.js";' }));
  },
};

/** The MQTT parser's buffer list would bring in a copy of Node's streams, which every command would then load. */
const nodeStreams = {
  name: "node-streams",
  setup({ onResolve }) {
    onResolve({ filter: /^readable-stream$/ }, () => ({ path: "node:stream", external: true }));
  },
};

/**
 * esbuild makes a part for each set of entries that share some code, and loading a part has a cost of its own. With
 * this, every entry imports all that a command needs to reach a server, which so becomes one part in place of forty.
 */
const oneCommonPart = {
  name: "one-common-part",
  setup({ onResolve, onLoad }) {
    onResolve({ filter: /\.ts$/ }, ({ kind, path, resolveDir }) => {
      if (kind === "dynamic-import" || kind === "entry-point")
        return { path: relative(".", resolve(resolveDir, path)), namespace: "entry" };
    });
    onLoad({ filter: /./, namespace: "entry" }, ({ path }) => {
      const imports = COMMON.map((file) => `import "./${file}";`).join("");
      return { contents: `${imports} export * from ${JSON.stringify(`./${path}`)};`, resolveDir: "." };
    });
  },
};

const bundling = {
  bundle: true,
  platform: "node",
  target: "node20.19",
  // Libraries' ES modules leave out what is not used.
  mainFields: ["module", "main"],
  external: [...NATIVE, ...UNUSED],
  plugins: [englishZod, nodeStreams],
  legalComments: "none",
  write: false,
  logLevel: "warning",
};

/** Node starts CommonJS sooner, and V8's code cache takes only scripts. */
const commonJs = {
  format: "cjs",
  platform: "node",
  supported: { "dynamic-import": false },
  define: { "import.meta.url": "importMetaUrl" },
};

/** esbuild wraps each export's getter in a second one, which V8 cannot inline, so that every use between parts is slow. */
const DIRECT_EXPORTS = [
  /^module\.exports = __toCommonJS\((\w+)\);$/m,
  'module.exports = Object.defineProperty($1, "__esModule", { value: true });',
];

function licenses(inputs) {
  const folders = new Set(inputs.flatMap((input) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(input)?.[0] ?? []));
  return [...folders].sort().map((folder) => {
    const { name, version, license } = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));
    const files = readdirSync(folder).filter((file) => /^(licen[cs]e|notice)/i.test(file));
    return [`${name} ${version} (${license})`, ...files.map((file) => readFileSync(join(folder, file), "utf8"))].join(
      "\n\n",
    );
  });
}

// esbuild splits only ES modules, so each part is converted afterwards. A command then loads only the parts that it uses.
const { outputFiles, metafile } = await build({
  ...bundling,
  plugins: [...bundling.plugins, oneCommonPart],
  entryPoints: { program: "cli/program.ts" },
  outdir: OUTPUT,
  outExtension: { ".js": ".cjs" },
  format: "esm",
  splitting: true,
  metafile: true,
});
const downloader = await build({
  ...bundling,
  entryPoints: { "download-mongod": "control-plane/mongod/download.ts" },
  outdir: OUTPUT,
  outExtension: { ".js": ".cjs" },
  format: "esm",
  metafile: true,
});
const files = new Map();
for (const { path, text } of [...outputFiles, ...downloader.outputFiles]) {
  const url = 'const importMetaUrl = require("node:url").pathToFileURL(__filename).href;';
  const banner = `"use strict"; ${text.includes("import.meta.url") ? url : ""}`;
  // For cli/bundle-sources.ts. esbuild's own marks are comments of a kind that it would now drop.
  const marked = text.replace(/^\/\/ (\S+)$/gm, (line, file) =>
    file in metafile.inputs ? `//! source: ${file}` : line,
  );
  const { code } = await transform(marked, { ...commonJs, banner, legalComments: "inline" });
  files.set(path, code.replace(...DIRECT_EXPORTS));
}
const hash = createHash("sha256")
  .update([...files.values()].join())
  .digest("hex")
  .slice(0, 16);
files.set(
  resolve(OUTPUT, "licenses.txt"),
  licenses(Object.keys({ ...metafile.inputs, ...downloader.metafile.inputs })).join(`\n${"-".repeat(80)}\n`),
);

const launcher = await build({
  ...bundling,
  ...commonJs,
  entryPoints: ["cli/main.ts"],
  define: { BUNDLE_HASH: JSON.stringify(hash) },
});

for (const folder of [OUTPUT, "dist/cli"]) {
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder, { recursive: true });
}
for (const [path, text] of files) writeFileSync(path, text);
writeFileSync("dist/cli/package.json", '{ "type": "commonjs" }\n');
writeFileSync("dist/cli/main.js", launcher.outputFiles[0].text, { mode: 0o755 });
