// The part of deploy/install.sh that needs Node. It unpacks the archive on its input, and prints the folder.
import { messageOf } from "../../schemas/errors.ts";
import { readArchive, unpack } from "../../system/releases/archive.ts";
import { Installation } from "../../system/releases/installation.ts";

const installation = Installation.forThisUser();
readArchive(process.stdin)
  .then((archive) => unpack(archive, process.argv[1] as string, installation))
  .then(
    (version) => console.log(installation.folderOf(version)),
    (error: unknown) => {
      console.error(`muster: ${messageOf(error)}`);
      process.exitCode = 1;
    },
  );
