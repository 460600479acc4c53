import test from "ava";
import { fetchRelease } from "../../agent/upgrade/download.ts";
import { pinnedSource, pinServer } from "../../agent/upgrade/pinned-server.ts";
import { parseJoinString } from "../../schemas/protocol/join-string.ts";
import { never } from "../../system/async.ts";
import { Installation } from "../../system/releases/installation.ts";
import { release } from "../../system/version.ts";
import { tempDir } from "../support/process.ts";
import { startServer } from "../support/server.ts";

const server = await startServer();
test.after.always(() => server.dispose());

const serverNow = async () => parseJoinString((await server.cli("token", "join-string")).stdout);

async function pinnedTo(details) {
  const installation = new Installation(tempDir());
  await pinServer(installation, details);
  return (claimed) => pinnedSource(installation, claimed, never());
}

test.serial("root takes no code from a server that only the agent's files name", async (t) => {
  const claimed = await serverNow();
  const sourceFor = await pinnedTo({ urls: claimed.urls, fingerprint: "ab".repeat(32) });
  const source = await sourceFor({ ...claimed, urls: [...claimed.urls, "https://127.0.0.1:1/mqtt"] });
  t.false(source.urls.some((url) => url.startsWith("https:")));
  await t.throwsAsync(fetchRelease(source, never()), { message: /another fingerprint/ });
});

test.serial("root's pin follows the CA through a rotation, and does not go back", async (t) => {
  const before = await serverNow();
  const sourceFor = await pinnedTo(before);
  t.is((await server.cli("ca", "rotate")).code, 0);
  const after = await serverNow();
  t.not(after.fingerprint, before.fingerprint);
  const source = await sourceFor(after);
  t.is(source.fingerprint, after.fingerprint);
  t.deepEqual(await fetchRelease(source, never()), release);
  t.is((await sourceFor(before)).fingerprint, after.fingerprint);
});
