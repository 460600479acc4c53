import type { VNode } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { save } from "../data/files.ts";
import { KEPT_LINES, type LogLine, LogTail, plainText, readLog } from "../data/log.ts";
import { Action } from "../ui/action.tsx";
import { formatNumber } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Failure, Panel } from "../ui/layout.tsx";

const PAINT_MS = 100;
const NEAR_END_PX = 24;

async function saveWholeLog(taskId: string): Promise<void> {
  const parts: Blob[] = [];
  for await (const chunks of readLog(taskId, false)) parts.push(new Blob(chunks.map(({ bytes }) => bytes)));
  save(parts, `${taskId}.log`);
}

function useLog(taskId: string): { lines: LogLine[]; done?: boolean; error?: unknown } {
  const [log, setLog] = useState<ReturnType<typeof useLog>>({ lines: [] });
  useEffect(() => {
    const leaving = new AbortController();
    const tail = new LogTail();
    let painting: ReturnType<typeof setTimeout> | undefined;
    let paintedAt = 0;
    function paint(): void {
      paintedAt = performance.now();
      setLog((log) => ({ ...log, lines: tail.lines }));
    }
    async function read(): Promise<void> {
      for await (const chunks of readLog(taskId, true, leaving.signal)) {
        for (const chunk of chunks) tail.add(chunk);
        // A long log is read as fast as it comes, and drawn only now and then.
        clearTimeout(painting);
        painting = setTimeout(paint, paintedAt + PAINT_MS - performance.now());
      }
    }
    read().then(
      () => setLog({ lines: tail.lines, done: true }),
      (error: unknown) => setLog({ lines: tail.lines, error }),
    );
    return () => leaving.abort();
  }, [taskId]);
  return log;
}

/** Follows a task's log, and stays at its end unless the reader has scrolled away. */
export function LogPanel({ taskId }: { taskId: string }): VNode {
  const { lines, done, error } = useLog(taskId);
  const view = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  useLayoutEffect(() => {
    if (atEnd.current) view.current?.scrollTo(0, view.current.scrollHeight);
  }, [lines]);

  const aside = lines.length > 0 && (
    <span class="actions">
      {lines[0]?.number !== 1 && <span class="faint">The last {formatNumber(KEPT_LINES)} lines</span>}
      <Action class="small" run={() => saveWholeLog(taskId)}>
        <Icon name="download" />
        Download log
      </Action>
    </span>
  );
  return (
    <Panel title="Log" aside={aside}>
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
