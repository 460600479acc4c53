import type { ComponentChildren, VNode } from "preact";
import { useEffect } from "preact/hooks";
import { messageOf } from "../../schemas/errors.ts";
import { escapeControls } from "../../schemas/text.ts";
import { Icon, type IconName } from "./icons.tsx";
import { Prose } from "./text.tsx";

interface Titled {
  title: string;
  children?: ComponentChildren;
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${escapeControls(title)} · Muster`;
  }, [title]);
}

export function PageHeading({ title, summary, children }: Titled & { summary: ComponentChildren }): VNode {
  useTitle(title);
  return (
    <header class="page-heading">
      <div>
        <h1>
          <bdi>{title}</bdi>
        </h1>
        <div class="summary">{summary}</div>
      </div>
      <div class="actions">{children}</div>
    </header>
  );
}

/** A titled card. `aside` sits across from the title. */
export function Panel({ title, aside, children }: Titled & { aside?: ComponentChildren }): VNode {
  return (
    <section class="panel" aria-label={title}>
      <header>
        <h2>{title}</h2>
        {aside}
      </header>
      {children}
    </section>
  );
}

export function Empty({ icon, title, text, children }: Titled & { icon: IconName; text: string }): VNode {
  return (
    <div class="empty">
      <span class="emblem">
        <Icon name={icon} />
      </span>
      <h3>{title}</h3>
      <p>
        <Prose text={text} />
      </p>
      {children}
    </div>
  );
}

export function Loading(): VNode {
  return (
    <div class="loading" role="progressbar" aria-label="Loading">
      <span />
      <span />
      <span />
    </div>
  );
}

export function Failure({ error }: { error: unknown }): VNode | null {
  if (!error) return null;
  return (
    <p class="note bad" role="alert">
      <Prose text={messageOf(error)} />
    </p>
  );
}

/** Named values. Those that are missing are left out. */
export function Facts({ facts }: { facts: Record<string, ComponentChildren> }): VNode {
  const present = Object.entries(facts).filter(([, value]) => value || value === 0);
  return (
    <dl class="facts">
      {present.map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

/** Free-form JSON as named values. */
export function DataFacts({ data }: { data: object }): VNode {
  const texts = Object.entries(data).map(([name, value]) => [
    name,
    <bdi key={name} class="mono">
      {typeof value === "string" ? value : JSON.stringify(value)}
    </bdi>,
  ]);
  return <Facts facts={Object.fromEntries(texts)} />;
}
