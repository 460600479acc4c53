import type { ComponentChildren, TargetedKeyboardEvent, VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** The stylesheet gives every row exactly this height. */
const ROW_PX = 56;
const SPARE_ROWS = 10;
const STEPS: Record<string, number> = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };

export interface Column<Row> {
  title: string;
  cell(row: Row): ComponentChildren;
  width?: string;
  /** Left out on a narrow screen. */
  minor?: boolean;
}

interface Props<Row> {
  name: string;
  rows: Row[];
  columns: Column<Row>[];
  idOf(row: Row): string;
}

function moveFocus(event: TargetedKeyboardEvent<HTMLElement>): void {
  const step = STEPS[event.key];
  const row = (event.target as HTMLElement).closest("tr");
  const link = (step === 1 ? row?.nextElementSibling : row?.previousElementSibling)?.querySelector("a");
  if (!step || !link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  link.focus({ preventScroll: true });
  link.closest("tr")?.scrollIntoView({ block: "nearest" });
  dispatchEvent(new Event("scroll"));
}

/** A table that scrolls with the page, and holds only the rows near the screen however many there are. */
export function Table<Row>({ name, rows, columns, idOf }: Props<Row>): VNode {
  const body = useRef<HTMLTableSectionElement>(null);
  const [above, setAbove] = useState(0);
  const [visible, setVisible] = useState(0);
  useLayoutEffect(() => {
    function measure(): void {
      setAbove(Math.floor(-(body.current?.getBoundingClientRect().top ?? 0) / ROW_PX));
      setVisible(Math.ceil(innerHeight / ROW_PX));
    }
    const listening = new AbortController();
    for (const event of ["scroll", "resize"]) addEventListener(event, measure, { signal: listening.signal });
    measure();
    return () => listening.abort();
  }, []);

  const size = visible + 2 * SPARE_ROWS;
  const first = Math.max(0, Math.min(above - SPARE_ROWS, rows.length - size));
  const shown = rows.slice(first, first + size);
  const spacer = (count: number): VNode | false =>
    count > 0 && <tr class="spacer" style={{ height: `${count * ROW_PX}px` }} />;
  return (
    <table aria-label={name} aria-rowcount={rows.length + 1} onKeyDown={moveFocus}>
      <thead>
        <tr>
          {columns.map(({ title, width, minor }) => (
            <th key={title} scope="col" class={minor ? "minor" : undefined} style={{ "--width": width }}>
              {title}
            </th>
          ))}
        </tr>
      </thead>
      <tbody ref={body}>
        {spacer(first)}
        {shown.map((row, index) => (
          <tr key={idOf(row)} aria-rowindex={first + index + 2}>
            {columns.map(({ title, cell, minor }) => (
              <td key={title} class={minor ? "minor" : undefined}>
                {cell(row)}
              </td>
            ))}
          </tr>
        ))}
        {spacer(rows.length - first - shown.length)}
      </tbody>
    </table>
  );
}

/** A row's first cell. Its link covers the whole row. */
export function RowTitle({ href, name, detail }: { href: string | undefined; name: string; detail: string }): VNode {
  return (
    <>
      <a class="row-link" href={href}>
        <bdi>{name}</bdi>
      </a>
      <div class="detail mono">{detail}</div>
    </>
  );
}
