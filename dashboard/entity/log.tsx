import type { VNode } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { consoleFileName, DEFAULT_CONSOLE, MOST_CONSOLES } from "../../schemas/entities/stored-console.ts";
import { save } from "../data/files.ts";
import { type Chunk, KEPT_LINES, type LogLine, LogTail, plainText, readLog } from "../data/log.ts";
import { Action } from "../ui/action.tsx";
import { formatNumber } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Failure, Panel } from "../ui/layout.tsx";

const PAINT_MS = 100;
const NEAR_END_PX = 24;

/** The last lines of each console, by its port. Those of the rest of the log are under undefined. */
type Sections = Map<string | undefined, LogLine[]>;

async function saveSection(taskId: string, port: string | undefined): Promise<void> {
  const parts: Blob[] = [];
  for await (const chunks of readLog(taskId, false))
    parts.push(new Blob(chunks.filter((chunk) => chunk.console === port).map(({ bytes }) => bytes)));
  save(parts, port === undefined ? `${taskId}.log` : consoleFileName(port));
}

function useLog(taskId: string): { sections: Sections; done?: boolean; error?: unknown } {
  const [log, setLog] = useState<ReturnType<typeof useLog>>({ sections: new Map() });
  useEffect(() => {
    const leaving = new AbortController();
    const tails = new Map<string | undefined, LogTail>();
    const sections = (): Sections => new Map([...tails].map(([port, { lines }]) => [port, lines]));
    let painting: ReturnType<typeof setTimeout> | undefined;
    let paintedAt = 0;
    function paint(): void {
      paintedAt = performance.now();
      setLog((log) => ({ ...log, sections: sections() }));
    }
    function add(chunk: Chunk): void {
      if (!tails.has(chunk.console) && tails.size <= MOST_CONSOLES) tails.set(chunk.console, new LogTail());
      tails.get(chunk.console)?.add(chunk);
    }
    async function read(): Promise<void> {
      for await (const chunks of readLog(taskId, true, leaving.signal)) {
        for (const chunk of chunks) add(chunk);
        // A long log is read as fast as it comes, and drawn only now and then.
        clearTimeout(painting);
        painting = setTimeout(paint, paintedAt + PAINT_MS - performance.now());
      }
    }
    read().then(
      () => setLog({ sections: sections(), done: true }),
      (error: unknown) => setLog({ sections: sections(), error }),
    );
    return () => leaving.abort();
  }, [taskId]);
  return log;
}

interface SectionProps {
  taskId: string;
  role: string | undefined;
  port: string | undefined;
  lines: LogLine[];
  done: boolean | undefined;
  error: unknown;
}

/** Follows a task's log, with a panel for each stored console. `role` is for one member of a group. */
export function LogPanel({ taskId, role }: { taskId: string; role?: string }): VNode {
  const { sections, done, error } = useLog(taskId);
  const shown: Sections = sections.size > 0 ? sections : new Map([[undefined, []]]);
  return (
    <>
      {[...shown].map(([port, lines]) => (
        <Section key={port ?? ""} {...{ taskId, role, port, lines, done, error }} />
      ))}
    </>
  );
}

/** It stays at its end unless the reader has scrolled away. */
function Section({ taskId, role, port, lines, done, error }: SectionProps): VNode {
  const what = port === undefined ? "Log" : port === DEFAULT_CONSOLE ? "Console" : `Console ${port}`;
  const view = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  useLayoutEffect(() => {
    if (atEnd.current) view.current?.scrollTo(0, view.current.scrollHeight);
  }, [lines]);

  const aside = lines.length > 0 && (
    <span class="actions">
      {lines[0]?.number !== 1 && <span class="faint">The last {formatNumber(KEPT_LINES)} lines</span>}
      <Action class="small" run={() => saveSection(taskId, port)}>
        <Icon name="download" />
        {port === undefined ? "Download log" : "Download console"}
      </Action>
    </span>
  );
  return (
    <Panel title={role ? `${what} of ${role}` : what} aside={aside}>
      <Failure error={error} />
      <div
        ref={view}
        class="log"
        role="log"
        // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it
        tabIndex={0}
        onScroll={({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) => {
          atEnd.current = scrollHeight - scrollTop - clientHeight < NEAR_END_PX;
        }}
      >
        {lines.map((line) => (
          <div key={line.number} class={line.stream} data-line={line.number}>
            {plainText(line)}
          </div>
        ))}
        {lines.length === 0 && <p>{done ? "It wrote nothing." : "No output yet."}</p>}
      </div>
    </Panel>
  );
}
