import type { ComponentChildren, VNode } from "preact";
import type { EntityKind, Inspection } from "../../schemas/entities/monitoring.ts";
import { messageOf } from "../../schemas/errors.ts";
import { fleetTopic } from "../../schemas/protocol/topics.ts";
import { call } from "../data/api.ts";
import { useLive } from "../data/live.ts";
import { href, pageOf, replaceAddress } from "../data/router.ts";
import { capitalize } from "../ui/format.ts";
import { Icon } from "../ui/icons.tsx";
import { Empty, Loading, PageHeading } from "../ui/layout.tsx";
import type { Tone } from "../ui/states.tsx";
import { CopyButton, type Names, Prose } from "../ui/text.tsx";
import { RolesPanel } from "./roles.tsx";
import { StatechartPanel } from "./statechart.tsx";
import { TimelinePanel } from "./timeline.tsx";

interface InspectedProps {
  kind: EntityKind;
  id: string;
  page(props: { inspection: Inspection }): VNode;
}

/** Keeps an inspection current, and shows its page. An address with a name or a prefix leads to the one with the id. */
export function Inspected({ kind, id, page: Page }: InspectedProps): VNode {
  const { value, error } = useLive(
    async () => {
      const inspection = await call("fleet/inspect", { reference: decodeURIComponent(id) });
      const address = pageOf(inspection.id) as string;
      if (location.hash === `#/${kind}s/${id}` && location.hash !== address) replaceAddress(address);
      return inspection;
    },
    id,
    /^\w+$/.test(id) ? fleetTopic(`${kind}s`, id) : undefined,
  );
  if (value?.kind === kind) return <Page inspection={value} />;
  if (!error) return <Loading />;
  return (
    <Empty icon={kind} title={`No such ${kind}`} text={messageOf(error)}>
      <a class="button" href={href(`${kind}s`)}>
        See all {kind}s
      </a>
    </Empty>
  );
}

export interface Verdict {
  tone: Tone;
  title: string;
  findings: string[];
}

/** The server's diagnosis if it has one, and otherwise the `allClear` text. */
export function verdictOf({ diagnosis, task }: Inspection, allClear: string): Verdict {
  // A group's diagnosis names each of its members, and a member's its group. Neither is trouble.
  const links = task?.roles?.filter(({ task_id }) => task_id).length ?? Number(task?.group !== undefined);
  if (links > 0 && diagnosis.length === links) return { tone: "busy", title: "In use", findings: diagnosis };
  return diagnosis.length > 0
    ? { tone: "warn", title: "Why is it stuck?", findings: diagnosis }
    : { tone: "good", title: "Nothing is in its way", findings: [allClear] };
}

/** For what an operator has taken out of the fleet, and so is not stuck. */
export function outOfService({ findings }: Verdict): Verdict {
  return { tone: "quiet", title: "Out of service", findings };
}

function Diagnosis({ verdict: { tone, title, findings }, names }: { verdict: Verdict; names: Names }): VNode {
  return (
    <section class={`diagnosis ${tone}`} aria-label="Diagnosis" aria-live="polite">
      <Icon name={tone === "good" ? "check" : tone === "busy" ? "play" : "alert"} />
      <div>
        <h2>{title}</h2>
        {findings.map((text) => (
          <p key={text}>
            <Prose text={text} names={names} />
          </p>
        ))}
      </div>
    </section>
  );
}

interface EntityPageProps {
  inspection: Inspection;
  name: string;
  badges: ComponentChildren;
  actions: ComponentChildren;
  verdict: Verdict;
  /** Panels as wide as the page, between the diagnosis and the statechart. */
  wide?: ComponentChildren;
  /** Panels beside the timeline. */
  children: ComponentChildren;
}

/** The frame that the pages of hosts, devices and tasks share. */
export function EntityPage({ inspection, name, badges, actions, verdict, wide, children }: EntityPageProps): VNode {
  const { kind, id, names } = inspection;
  return (
    <>
      <nav class="crumbs" aria-label="Breadcrumb">
        <a href={href(`${kind}s`)}>{capitalize(kind)}s</a>
        <span>/</span>
        <span class="mono">{id}</span>
        <CopyButton text={id} what="the id" />
      </nav>
      <PageHeading title={name} summary={badges}>
        {actions}
      </PageHeading>
      <div class="stack">
        <Diagnosis verdict={verdict} names={names} />
        {wide}
        <StatechartPanel inspection={inspection} />
        <div class="columns">
          <TimelinePanel inspection={inspection} />
          <div class="stack">
            {inspection.task && <RolesPanel task={inspection.task} />}
            {children}
          </div>
        </div>
      </div>
    </>
  );
}
