import { signal } from "@preact/signals";
import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { formatTerm } from "../../schemas/selector.ts";
import { serverNow } from "../data/clock.ts";
import { href, pageOf } from "../data/router.ts";
import { self } from "../data/session.ts";
import { notifyFailure } from "../data/toasts.ts";
import { placeOfCommand } from "./commands.ts";
import { formatAgo, formatTime } from "./format.ts";
import { Icon } from "./icons.tsx";

const COPIED_MS = 1500;
const LINE_CHARACTERS = 36;
const MARKUP = /(`muster [^`]+`|\b[hdtk]_[0-9a-z]{16,18}\b|\d{4}-\d\d-\d\dT[\d:.]{8,12}Z)/;

export type Names = Record<string, string>;

/** The time by the server's clock, to the second. */
export const now = signal(serverNow());
setInterval(() => {
  if (!document.hidden) now.value = serverNow();
}, 1000);

export function Ago({ time }: { time: string }): VNode {
  return (
    <time dateTime={time} title={formatTime(time)}>
      {formatAgo(time, now.value)}
    </time>
  );
}

/** A host, device, task or key by its name if that is known, and as a link if it has a page. */
export function Ref({ id, names }: { id: string; names?: Names }): VNode {
  const name = names?.[id] ?? (id === self.value?.key_id ? self.value.name : undefined);
  const page = pageOf(id);
  const text = <bdi class={name === undefined && id.includes("_") ? "mono" : undefined}>{name ?? id}</bdi>;
  return page ? (
    <a href={page} title={id}>
      {text}
    </a>
  ) : (
    <span title={id}>{text}</span>
  );
}

function Advice({ command }: { command: string }): VNode {
  const place = placeOfCommand(command);
  return place ? <a href={place.href}>{place.text}</a> : <code>{command}</code>;
}

/** A sentence from the server, with its commands, ids and times set as such. */
export function Prose({ text, names }: { text: string; names?: Names }): VNode {
  // The server follows a key's name with its id, for commands.
  const pieces = text
    .replace(/ \(k_\w{16}\)/g, "")
    .split(MARKUP)
    .map((piece, index) => {
      if (index % 2 === 0) return piece;
      if (piece.startsWith("`")) return <Advice key={index} command={piece.slice(1, -1)} />;
      if (piece[1] === "_") return <Ref key={index} id={piece} names={names} />;
      return Number.isNaN(Date.parse(piece)) ? piece : formatTime(piece);
    });
  return <>{pieces}</>;
}

export function CopyButton({ text, what }: { text: string; what: string }): VNode {
  const [copied, setCopied] = useState(false);
  async function copy(): Promise<void> {
    await navigator.clipboard.writeText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), COPIED_MS);
  }
  return (
    <button type="button" class="plain" aria-label={`Copy ${what}`} onClick={() => copy().catch(notifyFailure)}>
      <Icon name={copied ? "check" : "copy"} />
    </button>
  );
}

export function Command({ text }: { text: string }): VNode {
  return (
    <div class="command">
      <code>{text}</code>
      <CopyButton text={text} what="the command" />
    </div>
  );
}

/** A label, which leads to everything in its section that has it. */
export function Label({ name, value, section, tabIndex }: LabelProps): VNode {
  const selector = formatTerm(name, value);
  return (
    <a class="label" href={href(section, { selector })} title={selector} tabIndex={tabIndex}>
      <span>{name}=</span>
      <bdi>{value}</bdi>
    </a>
  );
}

interface LabelProps {
  name: string;
  value: string;
  section: string;
  tabIndex?: number;
}

/** As many labels as can be read on one line. The last come first, since people have set those. */
export function LabelLine({ labels, section }: { labels: Record<string, string>; section: string }): VNode {
  const entries = Object.entries(labels).reverse();
  const terms = entries.map(([name, value]) => formatTerm(name, value));
  const fits = (index: number): boolean => terms.slice(0, index + 1).join("   ").length <= LINE_CHARACTERS;
  const shown = entries.filter((_, index) => index === 0 || fits(index));
  return (
    <div class="label-line">
      {shown.map(([name, value]) => (
        <Label key={name} name={name} value={value} section={section} tabIndex={-1} />
      ))}
      {entries.length > shown.length && (
        <span class="faint" title={terms.slice(shown.length).join(", ")}>
          +{entries.length - shown.length}
        </span>
      )}
    </div>
  );
}
