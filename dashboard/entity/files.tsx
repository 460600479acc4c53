import type { VNode } from "preact";
import type { OutputFile, Task } from "../../schemas/entities/task.ts";
import { formatBytes } from "../../schemas/text.ts";
import { download, downloadAll } from "../data/files.ts";
import { Action } from "../ui/action.tsx";
import { Icon } from "../ui/icons.tsx";
import { Panel } from "../ui/layout.tsx";

/** `whole` is its path among all the task's files. */
type Listed = OutputFile & { role: string; whole: string };

/** A browser saves no folders, so a file whose name another has too keeps its path in its name. */
function saveNames(files: Listed[]): string[] {
  const lastPart = ({ path }: Listed): string => path.split("/").at(-1) as string;
  const lastParts = files.map((file) => lastPart(file).toLowerCase());
  const taken = new Set<string>();
  return files.map((file, index) => {
    const alone = lastParts.every((other, at) => at === index || other !== lastParts[index]);
    let name = alone ? lastPart(file) : file.whole.replaceAll("/", "_");
    while (taken.has(name.toLowerCase())) name = `_${name}`;
    taken.add(name.toLowerCase());
    return name;
  });
}

export function FilesPanel({ task: { task_id, files = {}, attempts } }: { task: Task }): VNode | null {
  const retried = attempts.length > 1;
  const outputs = attempts.flatMap(({ attempt, files, late }) =>
    (files ?? late?.files ?? []).map((file) => ({
      ...file,
      role: retried ? `attempt ${attempt}` : "output",
      whole: retried ? `attempt-${attempt}/${file.path}` : file.path,
    })),
  );
  const inputs = Object.entries(files).map(([role, file]) => {
    const path = file.filename ?? role;
    return { ...file, path, role, whole: `${role}/${path}` };
  });
  const all = [...outputs, ...inputs];
  if (all.length === 0) return null;
  const names = saveNames(all);
  const archived = outputs.map((file) => ({ ...file, path: file.whole }));
  const aside = outputs.length > 1 && (
    <Action class="small" run={() => downloadAll(task_id, archived)}>
      <Icon name="download" />
      Download all outputs
    </Action>
  );
  return (
    <Panel title="Files" aside={aside}>
      <ul class="items">
        {all.map(({ path, sha256, size, role }, index) => (
          <li key={`${role} ${path}`}>
            <Action class="link" run={() => download(task_id, sha256, names[index] as string)}>
              <Icon name="download" />
              <bdi>{path}</bdi>
            </Action>
            <span class="faint">
              {role} · {formatBytes(size)}
            </span>
          </li>
        ))}
      </ul>
    </Panel>
  );
}
