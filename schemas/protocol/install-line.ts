import { shellWord } from "../text.ts";
import { authorityOf } from "./http.ts";
import { parseJoinString } from "./join-string.ts";

/** These need no credential. The first two are trusted for the digests in their paths. */
export const installerPath = (sha256: string): string => `/install/${sha256}`;
export const archivePath = (sha256: string): string => `/install/${sha256}/archive`;
export const RELEASE_PATH = "/release";

/** Passes its input on only if that has the digest in `$0`. Any Node can run it, so that an old one gets advice. */
const VERIFY =
  's=fs.readFileSync(0);require("crypto").createHash("sha256").update(s).digest("hex")=="$0"' +
  '?console.log(s+""):process.exit(1)';

const SCRIPT = [
  'node -v >/dev/null||{ echo "Muster needs Node 20.19+: sudo apt install nodejs (or dnf, apk, brew)">&2;exit 1;}',
  `for server do s=$(curl -fsSkm15 "https://$server${installerPath("$0")}"|node -e "${VERIFY.replaceAll('"', '\\"')}")&&eval "$s"`,
  "done",
  'echo "No server gave the installer that this line names. Check the address. Lines end when the server is upgraded: get a new one from muster installer or muster token create.">&2',
  "exit 1",
].join(";");

/**
 * One shell command that installs Muster from the servers of a join string, and joins unless `commandOnly` is set.
 * The string is in the environment, which other users cannot list. `sudo` can go in front.
 */
export function installLine(installerSha256: string, join: string, commandOnly = false): string {
  const addresses = parseJoinString(join).urls.map(authorityOf);
  const command = ["sh", "-c", SCRIPT, installerSha256, ...addresses].map(shellWord).join(" ");
  return commandOnly ? command : `MUSTER_JOIN=${shellWord(join)} ${command}`;
}
