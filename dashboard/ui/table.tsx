import type { ComponentChildren, TargetedKeyboardEvent, VNode } from "preact";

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
  /** On a narrow screen each row's cells wrap, so that none is left out. */
  wraps?: boolean;
}

function moveFocus(event: TargetedKeyboardEvent<HTMLElement>): void {
  const step = STEPS[event.key];
  const row = (event.target as HTMLElement).closest("tr");
  const link = (step === 1 ? row?.nextElementSibling : row?.previousElementSibling)?.querySelector("a");
  if (!step || !link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  link.focus({ preventScroll: true });
  link.closest("tr")?.scrollIntoView({ block: "nearest" });
}

export function Table<Row>({ name, rows, columns, idOf, wraps }: Props<Row>): VNode {
  return (
    <table aria-label={name} class={wraps ? "wraps" : undefined} onKeyDown={moveFocus}>
      <thead>
        <tr>
          {columns.map(({ title, width, minor }) => (
            <th key={title} scope="col" class={minor ? "minor" : undefined} style={{ "--width": width }}>
              {title}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row) => (
          <tr key={idOf(row)}>
            {columns.map(({ title, cell, minor }) => (
              <td key={title} class={minor ? "minor" : undefined}>
                {cell(row)}
              </td>
            ))}
          </tr>
        ))}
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
