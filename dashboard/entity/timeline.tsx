import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { Inspection, TimelineEntry } from "../../schemas/entities/monitoring.ts";
import { hasRole } from "../data/session.ts";
import { capitalize, formatTime } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Panel } from "../ui/layout.tsx";
import { toneOf } from "../ui/states.tsx";
import { Prose, Ref } from "../ui/text.tsx";
import { AuditLink } from "./audit-link.tsx";

const FIRST_SHOWN = 12;

function Entry({ entry, inspection: { id, names } }: { entry: TimelineEntry; inspection: Inspection }): VNode {
  const { at, event, from, to, cause, by, subject, others } = entry;
  if (event === "gap") return <li class="gap">{cause}</li>;
  const moved = to !== "" && from !== to;
  return (
    <li>
      <span class={`dot ${moved ? toneOf(to) : "quiet"}`} />
      <div>
        <p class="what">
          <strong>{capitalize(event.replaceAll("_", " "))}</strong>
          {subject !== id && !others && <Ref id={subject} names={names} />}
          {moved && (
            <span class="move">
              {from}
              <Icon name="arrow" />
              {to}
            </span>
          )}
        </p>
        <p class="detail">
          <Prose text={cause.replace(/\.$/, "")} names={names} /> · by <Ref id={by} names={names} />
        </p>
        {others && (
          <details class="detail">
            <summary>{others.length + 1} devices</summary>
            {[subject, ...others].map((device) => (
              <Ref key={device} id={device} names={names} />
            ))}
          </details>
        )}
      </div>
      <time dateTime={at} title={at}>
        {formatTime(at)}
      </time>
    </li>
  );
}

export function TimelinePanel({ inspection }: { inspection: Inspection }): VNode {
  const [whole, setWhole] = useState(false);
  const { timeline } = inspection;
  const shown = (whole ? timeline : timeline.slice(-FIRST_SHOWN)).toReversed();
  return (
    <Panel
      title="Timeline"
      aside={
        <span class="faint">
          Newest first{hasRole("admin") && " · "}
          <AuditLink id={inspection.id} />
        </span>
      }
    >
      <ol class="timeline">
        {shown.map((entry) => (
          <Entry
            key={`${entry.at} ${entry.subject} ${entry.event} ${entry.to} ${entry.cause}`}
            entry={entry}
            inspection={inspection}
          />
        ))}
      </ol>
      {shown.length < timeline.length && (
        <button type="button" class="more" onClick={() => setWhole(true)}>
          Show {timeline.length - shown.length} earlier
        </button>
      )}
    </Panel>
  );
}
