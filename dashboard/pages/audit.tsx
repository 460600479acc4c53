import type { VNode } from "preact";
import type { AuditEntry } from "../../schemas/entities/access.ts";
import { call } from "../data/api.ts";
import { useLivePages } from "../data/live.ts";
import { route } from "../data/router.ts";
import { Choice, NoMatch, Scope } from "../ui/filters.tsx";
import { formatTime } from "../ui/format.ts";
import { Failure, Loading, PageHeading } from "../ui/layout.tsx";
import { Badge } from "../ui/states.tsx";
import { type Column, Table } from "../ui/table.tsx";
import { type Names, Ref } from "../ui/text.tsx";

function describe(details: AuditEntry["details"]): string {
  return Object.entries(details)
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`)
    .join(", ");
}

function columnsWith(names: Names): Column<AuditEntry>[] {
  return [
    {
      title: "Operation",
      cell: ({ operation, details }) => (
        <>
          <strong>{operation}</strong>
          <div class="detail" title={describe(details)}>
            {describe(details)}
          </div>
        </>
      ),
    },
    { title: "Target", width: "19%", minor: true, cell: ({ target }) => target && <Ref id={target} names={names} /> },
    {
      title: "By",
      width: "15%",
      cell: ({ by, address }) => (
        <>
          <Ref id={by} names={names} />
          <div class="detail mono">{address}</div>
        </>
      ),
    },
    {
      title: "Outcome",
      width: "13%",
      cell: ({ outcome }) => (
        <Badge
          state={outcome === "ok" ? "done" : outcome.replaceAll("_", " ")}
          tone={outcome === "ok" ? "good" : "bad"}
        />
      ),
    },
    { title: "Time", width: "18%", minor: true, cell: ({ at }) => <time dateTime={at}>{formatTime(at)}</time> },
  ];
}

export function AuditPage(): VNode {
  const { key: by, target } = route.value.query;
  const { value, error, showMore } = useLivePages(
    (cursor) => call("audit/list", { by, target, cursor }),
    `${by} ${target}`,
  );
  const keys = useLivePages((cursor) => call("keys/list", { cursor, limit: 1000 }), "").value ?? [];
  const names = Object.fromEntries(keys.map(({ key_id, name }) => [key_id, name]));
  return (
    <>
      <PageHeading title="Audit log" summary="What each key has done, newest first.">
        <Scope name="target" names={names} />
        <Choice name="key" any="Any key" choices={names} />
      </PageHeading>
      <Failure error={error} />
      {!value && !error && <Loading />}
      {value?.length === 0 && <NoMatch />}
      {value?.[0] && (
        <Table name="audit log" rows={value} columns={columnsWith(names)} idOf={({ audit_id }) => audit_id} />
      )}
      {showMore && (
        <button type="button" class="more" onClick={showMore}>
          Show older entries
        </button>
      )}
    </>
  );
}
