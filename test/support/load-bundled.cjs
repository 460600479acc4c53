// Ava requires a test file and awaits what it gets. This gives it the file's bundle: see bundle.js.
const { join, relative } = require("node:path");
const { pathToFileURL } = require("node:url");

require.extensions[".ts"] = (module, path) => {
  const bundled = relative(join(__dirname, "../.."), path).replace(/\.ts$/, ".mjs");
  module.exports = import(pathToFileURL(join(process.env.MUSTER_TEST_BUNDLE, bundled)));
};
